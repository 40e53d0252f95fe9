#include "storage/packing.h"

#include <algorithm>
#include <limits>
#include <type_traits>

namespace replaybank {
namespace {

template <std::size_t SIZE>
using Pattern = std::conditional_t<
    SIZE == 1, std::uint8_t,
    std::conditional_t<SIZE == 2, std::uint16_t, std::conditional_t<SIZE == 4, std::uint32_t, Word>>>;

template <class T>
auto pattern_of(T value) {
    return std::bit_cast<Pattern<sizeof(T)>>(value);
}

// A narrow type turns any value into something. The value fits if the same bits come back.

template <class Whole>
struct AsWhole {
    using Kept = Whole;

    template <class T>
    static Kept narrow(T value) {
        if constexpr (std::is_floating_point_v<T>) {
            const bool is_inside = (value >= T{-32768}) & (value <= T{32767});
            return static_cast<Kept>(static_cast<std::int32_t>(is_inside ? value : T{0}));
        } else {
            return static_cast<Kept>(value);
        }
    }

    static Kept widen(Kept kept) { return kept; }
};

// A processor can be told to take subnormal floats as zeros, so no conversion may make or need one.
template <class T>
std::uint32_t float_pattern(T value) {
    const std::uint32_t pattern = pattern_of(static_cast<float>(value));
    const bool is_subnormal = sizeof(T) > 4 && (pattern & 0x7F800000) == 0;
    return is_subnormal ? pattern & 0x80000000 : pattern;
}

struct AsFloat32 {
    using Kept = std::uint32_t;

    static Kept narrow(double value) { return float_pattern(value); }
    static float widen(Kept kept) { return std::bit_cast<float>(kept); }
};

struct AsBfloat16 {
    using Kept = std::uint16_t;

    template <class T>
    static Kept narrow(T value) {
        return static_cast<Kept>(float_pattern(value) >> 16);
    }

    static float widen(Kept kept) { return std::bit_cast<float>(std::uint32_t{kept} << 16); }
};

struct AsFloat16 {
    using Kept = std::uint16_t;

    static constexpr std::int32_t BIAS = 112 << 23;  // between the exponents of the two types
    static constexpr std::int32_t LEAST_NORMAL = 113 << 23;

    template <class T>
    static Kept narrow(T value) {
        const std::uint32_t pattern = float_pattern(value);
        const auto size = static_cast<std::int32_t>(pattern & 0x7FFFFFFF);
        const bool is_small = size < LEAST_NORMAL;
        const auto small = static_cast<std::int32_t>(std::bit_cast<float>(is_small ? size : 0) * 0x1p24F);
        const std::int32_t large = (size - (size >= 0x7F800000 ? 2 * BIAS : BIAS)) >> 13;
        return static_cast<Kept>((pattern >> 16 & 0x8000) | ((is_small ? small : large) & 0x7FFF));
    }

    static float widen(Kept kept) {
        const std::int32_t size = kept & 0x7FFF;
        const auto small = std::bit_cast<std::int32_t>(static_cast<float>(size) * 0x1p-24F);
        const std::int32_t large = (size << 13) + (size >= 0x7C00 ? 2 * BIAS : BIAS);
        const auto pattern = static_cast<std::uint32_t>(size < 0x400 ? small : large);
        return std::bit_cast<float>(pattern | (kept & 0x8000U) << 16);
    }
};

constexpr Index PIECE = 128;  // values: a loop over so many becomes vector code

// A processor's own prefetching stops at the end of each page.
template <class T>
void fetch_later_piece(const Byte* piece) {
    for (Index offset = 0; offset < PIECE * Index{sizeof(T)}; offset += CACHE_LINE) {
        prefetch(address_of(piece) + offset + 4096);
    }
}

// Whether `misses` gives zero for each value.
template <class T, class Misses>
bool none_misses(const Byte* values, Index count, const Misses& misses) {
    for (Index start = 0; start < count; start += PIECE) {
        if (count > PIECE) {
            fetch_later_piece<T>(values + start * Index{sizeof(T)});
        }
        Pattern<sizeof(T)> found = 0;
        for (Index at = start; at < std::min(start + PIECE, count); ++at) {
            found |= misses(load<T>(values + at * Index{sizeof(T)}));
        }
        if (found != 0) {
            return false;
        }
    }
    return true;
}

template <class T, class Narrow>
struct Narrowed {
    using Kept = typename Narrow::Kept;

    static Index row_size(Index width) { return width * Index{sizeof(Kept)}; }

    // NOLINTNEXTLINE(bugprone-signed-char-misuse)
    static T widen(Kept kept) { return static_cast<T>(Narrow::widen(kept)); }

    static bool fits(const Byte* values, Index rows, Index width) {
        return none_misses<T>(values, rows * width, [](T value) {
            return pattern_of(value) ^ pattern_of(widen(Narrow::narrow(value)));
        });
    }

    static void pack(const Byte* __restrict values, Index rows, Index width, Byte* __restrict packed) {
        const Index count = rows * width;
        for (Index start = 0; start < count; start += PIECE) {
            if (count > PIECE) {
                fetch_later_piece<T>(values + start * Index{sizeof(T)});
                fetch_later_piece<Kept>(packed + start * Index{sizeof(Kept)});
            }
            for (Index at = start; at < std::min(start + PIECE, count); ++at) {
                store(packed + at * Index{sizeof(Kept)},
                      Narrow::narrow(load<T>(values + at * Index{sizeof(T)})));
            }
        }
    }

    static void unpack(const Byte* __restrict packed, Index rows, Index width, Byte* __restrict values) {
        for (Index at = 0; at < rows * width; ++at) {
            store(values + at * Index{sizeof(T)}, widen(load<Kept>(packed + at * Index{sizeof(Kept)})));
        }
    }
};

// Zeros and ones, from the lowest bit up. Each row begins a byte. `ONE` is the pattern of a 1.
template <auto ONE>
struct AsBits {
    using T = decltype(ONE);

    static Index row_size(Index width) { return divide_up(width, 8); }

    static bool fits(const Byte* values, Index rows, Index width) {
        return none_misses<T>(values, rows * width, [](T value) { return value == ONE ? T{0} : value; });
    }

    static void pack(const Byte* values, Index rows, Index width, Byte* packed) {
        constexpr Word LOW_BITS_TO_TOP_BYTE = 0x0102040810204080;
        for (Index row = 0; row < rows; ++row) {
            for (Index start = 0; start < width; start += PIECE) {
                const Byte* piece = values + (row * width + start) * Index{sizeof(T)};
                const Index count = std::min(PIECE, width - start);
                Byte flags[PIECE] = {};
                fetch_later_piece<T>(piece);
                for (Index at = 0; at < count; ++at) {
                    flags[at] = static_cast<Byte>(load<T>(piece + at * Index{sizeof(T)}) != 0);
                }
                for (Index at = 0; at < count; at += 8) {
                    *packed++ = static_cast<Byte>(load<Word>(flags + at) * LOW_BITS_TO_TOP_BYTE >> 56);
                }
            }
        }
    }

    struct Nibbles {
        T values[16][4] = {};

        constexpr Nibbles() {
            for (unsigned at = 0; at < 64; ++at) {
                values[at / 4][at % 4] = (at / 4 >> at % 4 & 1) != 0 ? ONE : 0;
            }
        }
    };

    static void unpack(const Byte* packed, Index rows, Index width, Byte* values) {
        static constexpr Nibbles NIBBLES;
        for (Index row = 0; row < rows; ++row) {
            for (Index at = 0; at < width; at += 8) {
                Byte* eight = values + (row * width + at) * Index{sizeof(T)};
                const unsigned byte = *packed++;
                if (width - at >= 8) {
                    copy_bytes(eight, NIBBLES.values[byte & 15], 4 * sizeof(T));
                    copy_bytes(eight + 4 * sizeof(T), NIBBLES.values[byte >> 4], 4 * sizeof(T));
                    continue;
                }
                for (Index bit = 0; bit < width - at; ++bit) {
                    store<T>(eight + bit * Index{sizeof(T)}, (byte >> bit & 1) != 0 ? ONE : 0);
                }
            }
        }
    }
};

template <Index SIZE>
struct AsItIs {
    static Index row_size(Index width) { return width * SIZE; }
    static bool fits(const Byte* /*values*/, Index /*rows*/, Index /*width*/) { return true; }
    static void pack(const Byte* from, Index rows, Index width, Byte* to) {
        copy_row(to, from, rows * width * SIZE);
    }
    static constexpr auto unpack = pack;
};

class PackerList {
public:
    PackerList(NumberType type, Index width, Index allowed) : type_(type), width_(width), allowed_(allowed) {}

    template <class Functions>
    void add(Packing packing) {
        const Index size = Functions::row_size(width_);
        const bool is_allowed = (allowed_ >> static_cast<int>(packing) & 1) != 0;
        const bool is_a_byte = packing == Packing::bits && width_ == 1;  // which `uint8` does faster
        if (packing == Packing::plain || (is_allowed && size < width_ * type_.size && !is_a_byte)) {
            packers.push_back({packing, size, Functions::fits, Functions::pack, Functions::unpack});
        }
    }

    // An unsigned type goes through the signed one of its size, and gets only unsigned packings.
    template <class T>
    void add_whole() {
        const bool is_signed = type_.kind == NumberType::Kind::signed_whole;
        add<AsBits<Pattern<sizeof(T)>{1}>>(Packing::bits);
        add_narrower<T, AsWhole<std::uint8_t>>(Packing::uint8);
        add_narrower<T, AsWhole<std::int8_t>>(Packing::int8, is_signed);
        add_narrower<T, AsWhole<std::int16_t>>(Packing::int16, is_signed);
        add_narrower<T, AsWhole<std::uint16_t>>(Packing::uint16);
        add_narrower<T, AsWhole<std::int32_t>>(Packing::int32, is_signed);
        add<AsItIs<sizeof(T)>>(Packing::plain);
    }

    template <class T>
    void add_real() {
        add<AsBits<std::bit_cast<Pattern<sizeof(T)>>(T{1})>>(Packing::bits);
        add_narrower<T, AsWhole<std::uint8_t>>(Packing::uint8);
        add_narrower<T, AsWhole<std::int8_t>>(Packing::int8);
        add_narrower<T, AsWhole<std::int16_t>>(Packing::int16);
        add_narrower<T, AsBfloat16>(Packing::bfloat16);
        add_narrower<T, AsFloat16>(Packing::float16);
        add_narrower<T, AsFloat32>(Packing::float32);
        add<AsItIs<sizeof(T)>>(Packing::plain);
    }

    std::vector<Packer> packers;

private:
    template <class T, class Narrow>
    void add_narrower(Packing packing, bool is_wanted = true) {
        if constexpr (sizeof(typename Narrow::Kept) < sizeof(T)) {
            if (is_wanted) {
                add<Narrowed<T, Narrow>>(packing);
            }
        }
    }

    NumberType type_;
    Index width_;
    Index allowed_;
};

}  // namespace

std::vector<Packer> packers_for(NumberType type, Index width, Index allowed) {
    PackerList list(type, width, allowed);
    const bool is_real = type.kind == NumberType::Kind::real;
    if (type.size == 1) {
        list.add_whole<std::int8_t>();
    } else if (type.size == 2 && is_real) {
        list.add<AsBits<std::uint16_t{0x3C00}>>(Packing::bits);
        list.add<AsItIs<2>>(Packing::plain);
    } else if (type.size == 2) {
        list.add_whole<std::int16_t>();
    } else if (type.size == 4) {
        is_real ? list.add_real<float>() : list.add_whole<std::int32_t>();
    } else if (type.size == 8) {
        is_real ? list.add_real<double>() : list.add_whole<std::int64_t>();
    } else {
        list.add<AsItIs<16>>(Packing::plain);  // NumPy's long double
    }
    return list.packers;
}

}  // namespace replaybank
