#include "codec/edges.h"

#include <algorithm>
#include <vector>

#include "simd.h"

namespace replaybank::edges {
namespace {

constexpr Byte LARGE = 255;
constexpr Index GROUP = 8;  // the pixels of one byte of bits

template <class Value>
Value folded(Value difference) {
    return static_cast<Value>(difference << 1 ^ -(difference >> (8 * sizeof(Value) - 1)));
}

template <class Value>
Value unfolded(Value number) {
    return static_cast<Value>(number >> 1 ^ -(number & 1));
}

Index count_edges(std::span<const Byte> bits) {
    Index count = 0;
    Index at = 0;
    for (; at + 8 <= std::ssize(bits); at += 8) {
        count += std::popcount(load<Word>(&bits[at]));
    }
    for (; at < std::ssize(bits); ++at) {
        count += std::popcount(bits[at]);
    }
    return count;
}

template <class Value>
Index apply_to(std::span<const Byte> frame, Byte* filtered) {
    constexpr Index SIZE = sizeof(Value);
    const Index count = std::ssize(frame) / SIZE;
    Byte* out = filtered + divide_up(count, GROUP);
    std::vector<Value> large;
    Value before = 0;
    for (Index first = 0; first < count; first += GROUP) {
        const Byte* group = &frame[first * SIZE];
        const Index length = std::min(GROUP, count - first);
        const bool is_flat = first > 0 && length == GROUP && same_bytes(group - SIZE, group, GROUP * SIZE);
        unsigned bits = 0;
        for (Index place = 0; !is_flat && place < length; ++place) {
            if (const auto value = load<Value>(group + place * SIZE); value != before) {
                const Value number = folded(static_cast<Value>(value - before));
                bits |= 1U << place;
                *out++ = static_cast<Byte>(std::min<Value>(number, LARGE));
                if (number >= LARGE) {
                    large.push_back(number);
                }
                before = value;
            }
        }
        filtered[first / GROUP] = static_cast<Byte>(bits);
    }
    for (Index byte = 0; byte < SIZE; ++byte) {
        out = std::transform(large.begin(), large.end(), out,
                             [=](Value number) { return static_cast<Byte>(number >> 8 * byte); });
    }
    return out - filtered;
}

// Fill the bytes from `at` to `stop` with a value. It may write on as far as `end`.
template <class Value>
[[gnu::always_inline]] inline void fill(Byte* at, const Byte* stop, const Byte* end, Value value) {
    constexpr Word ONE_IN_EACH = ~Word{0} / static_cast<Value>(~Word{0});
    const simd::Words values = simd::Words{} + value * ONE_IN_EACH;
    if (end - stop >= simd::WIDTH) [[likely]] {
        do {
            store(at, values);
            at += simd::WIDTH;
        } while (at < stop);
        return;
    }
    for (; stop - at >= simd::WIDTH; at += simd::WIDTH) {
        store(at, values);
    }
    for (; at < stop; at += sizeof value) {
        store(at, value);
    }
}

template <class Value>
void undo_to(std::span<const Byte> filtered, std::span<Byte> frame) {
    constexpr Index SIZE = sizeof(Value);
    const Index count = std::ssize(frame) / SIZE;
    const Index bit_bytes = divide_up(count, GROUP);
    const Byte* small = filtered.data() + bit_bytes;
    const Byte* large = small + count_edges(filtered.first(bit_bytes));
    const Index plane = (filtered.data() + filtered.size() - large) / SIZE;
    const Byte* end = frame.data() + frame.size();
    Byte* run = frame.data();
    Value value = 0;
    for (Index first = 0; first < count; first += 64) {
        Word bits = 0;
        if (count - first >= 64) {
            bits = load<Word>(&filtered[first / GROUP]);
        } else {
            copy_bytes(&bits, &filtered[first / GROUP], bit_bytes - first / GROUP);
            bits &= (Word{1} << (count - first)) - 1;
        }
        for (; bits != 0; bits &= bits - 1) {
            const Index place = first + std::countr_zero(bits);
            fill(run, &frame[place * SIZE], end, value);
            run = &frame[place * SIZE];
            Value number = *small++;
            if (number == LARGE) {
                number = 0;
                for (Index byte = 0; byte < SIZE; ++byte) {
                    number |= static_cast<Value>(Value{large[byte * plane]} << 8 * byte);
                }
                ++large;
            }
            value = static_cast<Value>(value + unfolded(number));
        }
    }
    fill(run, end, end, value);
}

template <class Work>
auto with_value_of(Index pixel, const Work& work) {
    return pixel == 2 ? work(std::uint16_t{}) : pixel == 4 ? work(std::uint32_t{}) : work(Word{});
}

}  // namespace

Index apply(Index pixel, std::span<const Byte> frame, Byte* filtered) {
    return with_value_of(pixel, [&](auto value) { return apply_to<decltype(value)>(frame, filtered); });
}

bool is_whole(Index pixel, std::span<const Byte> filtered, Index frame_size) {
    const Index bit_bytes = divide_up(frame_size / pixel, GROUP);
    if (bit_bytes > std::ssize(filtered)) {
        return false;
    }
    const auto rest = filtered.subspan(bit_bytes);
    const Index edges = count_edges(filtered.first(bit_bytes));
    return edges <= std::ssize(rest) &&
           std::ssize(rest) == edges + pixel * std::ranges::count(rest.first(edges), LARGE);
}

void undo(Index pixel, std::span<const Byte> filtered, std::span<Byte> frame) {
    with_value_of(pixel, [&](auto value) { undo_to<decltype(value)>(filtered, frame); });
}

}  // namespace replaybank::edges
