#include "codec/rice/groups.h"

#include <algorithm>
#include <array>

#include "simd.h"

namespace replaybank::rice {
namespace {

using simd::Bytes;
using simd::Words;

constexpr Byte LEFT = 8;
constexpr Index MAX_K = 6;
constexpr Index PARTS = GROUP / simd::WIDTH;  // the registers that a group fills
constexpr Word EACH_BYTE = 0x0101010101010101;

// The lower half of each lane of 16, 32 and 64 bits.
struct Half {
    Index bits;
    Word mask;
};
constexpr Half HALVES[3] = {{8, 0x00FF00FF00FF00FF}, {16, 0x0000FFFF0000FFFF}, {32, 0x00000000FFFFFFFF}};

// For each byte of the unary part: the zeros before each of its ones, a byte apiece; the number of ones; and
// the zeros after the last.
struct UnaryTables {
    Word gaps[256] = {};
    Byte ones[256] = {};
    Byte tails[256] = {};

    constexpr UnaryTables() {
        for (int byte = 0; byte < 256; ++byte) {
            for (int bit = 0; bit < 8; ++bit) {
                if ((byte >> bit & 1) == 0) {
                    ++tails[byte];
                } else {
                    gaps[byte] |= Word{tails[byte]} << 8 * ones[byte]++;
                    tails[byte] = 0;
                }
            }
        }
    }
};
constexpr UnaryTables UNARY;

using Residuals = std::array<Bytes, PARTS>;

Residuals folded(const Byte* actual, const Byte* prediction) {
    Residuals residuals;
    for (Index part = 0; part < PARTS; ++part) {
        const Bytes error =
            load<Bytes>(actual + part * simd::WIDTH) - load<Bytes>(prediction + part * simd::WIDTH);
        residuals[part] = (error + error) ^ Bytes(simd::SignedBytes(error) < 0);
    }
    return residuals;
}

// The sum of the residuals, each less its low `k` bits.
Index high_sum(const Residuals& residuals, Index k) {
    Index total = 0;
    for (const Bytes part : residuals) {
        total += simd::sum(Bytes((Words(part) >> k) & ((255 >> k) * EACH_BYTE)));
    }
    return total;
}

struct Price {
    Byte mode;
    Index bits;
};

Price price_of(const Residuals& residuals) {
    const Index total = high_sum(residuals, 0);
    if (total == 0) {
        return {0, 0};
    }
    Index k = 0;
    for (Index step = 1; step <= MAX_K; ++step) {  // the best k for a geometric distribution of this mean
        k += static_cast<Index>(total + GROUP / 2 > (GROUP + 1) << step);
    }
    return {static_cast<Byte>(k + 1), GROUP * (k + 1) + high_sum(residuals, k)};
}

// It is negative for a group of zeros.
Index k_of(Index mode) {
    return (mode & (LEFT - 1)) - 1;
}

// A code's modes, and where its other parts lie.
struct Parts {
    const Byte* modes;
    Index low_bytes = 0;
    Index unary_end;
    Index residuals = 0;

    Parts(std::span<const Byte> code, Index groups) : unary_end(std::ssize(code) - (groups + 1) / 2) {
        modes = code.data() + unary_end;
        int low_bits = 0;
        int coded = 0;
        for (Index pair = 0; pair < groups / 2; ++pair) {
            const int first = modes[pair] & 7;
            const int second = modes[pair] >> 4 & 7;
            low_bits += first + second;
            coded += static_cast<int>(first > 0) + static_cast<int>(second > 0);
        }
        if (groups % 2 == 1) {
            low_bits += modes[groups / 2] & 7;
            coded += static_cast<int>((modes[groups / 2] & 7) > 0);
        }
        low_bytes = Index{low_bits - coded} * GROUP / 8;
        residuals = coded * GROUP;
    }

    Index mode(Index group) const { return (modes[group >> 1] >> ((group & 1) * 4)) & 15; }
};

// Join the low bits of one register of residuals to their high parts, and give the differences they stand
// for.
[[gnu::always_inline]] inline Bytes unfolded(const Byte* lows, const Byte* highs, Index k) {
    Words words{};
    for (Index lane = 0; lane < simd::WIDTH / 8; ++lane) {
        words[lane] = load<Word>(lows + k * lane);
    }
    for (const Half half : {HALVES[2], HALVES[1], HALVES[0]}) {  // Each moves a lane's later values up.
        words = (words & half.mask) | ((words << (half.bits - k * (half.bits / 8))) & ~half.mask);
    }
    const Word low_mask = ((Word{1} << k) - 1) * EACH_BYTE;
    const Words residuals = (words & low_mask) | load<Words>(highs) << k;
    return Bytes((residuals >> 1) & (127 * EACH_BYTE)) ^ -Bytes(residuals & EACH_BYTE);
}

}  // namespace

Index plan(const Byte* picture, const Byte* guide, std::span<Byte> modes) {
    Index total = 0;
    for (Index group = 0; group < std::ssize(modes); ++group) {
        const Byte* actual = picture + group * GROUP;
        const Price guided = price_of(folded(actual, guide + group * GROUP));
        const Price left = price_of(folded(actual, actual - 1));
        modes[group] = left.bits < guided.bits ? left.mode + LEFT : guided.mode;
        total += std::min(guided.bits, left.bits) + 4;
    }
    return total;
}

Index write(const Byte* picture, const Byte* guide, std::span<const Byte> modes, std::span<Byte> code) {
    std::fill(code.begin(), code.end(), 0);
    Index bit = 0;
    for (const Byte mode : modes) {
        bit += GROUP * std::max<Index>(k_of(mode), 0);
    }
    Byte* lows = code.data();
    for (Index group = 0; group < std::ssize(modes); ++group) {
        const Index k = k_of(modes[group]);
        if (k < 0) {
            continue;
        }
        const Byte* actual = picture + group * GROUP;
        Byte residuals[GROUP];
        store(residuals, folded(actual, modes[group] >= LEFT ? actual - 1 : guide + group * GROUP));
        for (Index first = 0; first < GROUP; first += 8) {
            Word word = load<Word>(residuals + first) & (((Word{1} << k) - 1) * EACH_BYTE);
            for (const Half half : HALVES) {
                word = (word & half.mask) | (word & ~half.mask) >> (half.bits - k * (half.bits / 8));
            }
            store(lows, word | load<Word>(lows));
            lows += k;
        }
        for (const Byte residual : residuals) {
            bit += residual >> k;
            code[bit >> 3] |= static_cast<Byte>(1 << (bit & 7));
            ++bit;
        }
    }
    const Index end = divide_up(bit, 8);
    for (Index group = 0; group < std::ssize(modes); ++group) {
        code[end + group / 2] |= static_cast<Byte>(modes[group] << (group % 2 * 4));
    }
    return end + (std::ssize(modes) + 1) / 2;
}

void read(std::span<const Byte> code, Index groups, const Byte* guide, Byte* picture, Byte* spare) {
    const Parts parts(code, groups);
    Byte* next_high = spare;
    Word zeros = 0;
    for (const Byte byte : code.subspan(parts.low_bytes, parts.unary_end - parts.low_bytes)) {
        store(next_high, UNARY.gaps[byte] + zeros);
        next_high += UNARY.ones[byte];
        zeros = (zeros & -static_cast<Word>(byte == 0)) + UNARY.tails[byte];
    }

    const Byte* lows = code.data();
    const Byte* highs = spare;
    for (Index group = 0; group < groups; ++group) {
        const Index mode = parts.mode(group);
        const Index k = k_of(mode);
        const Bytes is_left = Bytes{} - static_cast<Byte>(mode >> 3);
        for (Index at = group * GROUP; at < (group + 1) * GROUP; at += simd::WIDTH) {
            Bytes errors{};
            if (k >= 0) {
                errors = unfolded(lows, highs, k);
                lows += k * simd::WIDTH / 8;
                highs += simd::WIDTH;
            }
            // Both predictions cost less than a wrong branch.
            const Bytes from_left = simd::running_sums(errors) + picture[at - 1];
            const Bytes from_guide = load<Bytes>(guide + at) + errors;
            store(picture + at, (from_left & is_left) | (from_guide & ~is_left));
        }
    }
}

bool is_sound(std::span<const Byte> code, Index groups) {
    if (std::ssize(code) < (groups + 1) / 2) {
        return false;
    }
    const Parts parts(code, groups);
    Index ones = 0;
    for (Index at = parts.low_bytes; at < parts.unary_end; ++at) {
        ones += UNARY.ones[code[at]];
    }
    return parts.low_bytes <= parts.unary_end && ones == parts.residuals;
}

}  // namespace replaybank::rice
