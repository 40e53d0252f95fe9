#include "storage/layout.h"

#include <type_traits>

#include "codec/colours.h"

namespace replaybank {
namespace {

template <class Float>
struct Terms {
    Float divisor;
    Float factor;
    Float offset;

    explicit Terms(const Scale& scale)
        : divisor(static_cast<Float>(scale.divisor)),
          factor(static_cast<Float>(scale.factor)),
          offset(static_cast<Float>(scale.offset)) {}

    Float value(int byte) const { return static_cast<Float>(byte) / divisor * factor + offset; }
};

template <class Float>
bool narrow_as(Terms<Float> terms, const Byte* __restrict floats, Index count, Byte* __restrict bytes) {
    using Bits = std::conditional_t<sizeof(Float) == 4, std::uint32_t, std::uint64_t>;
    const Float steps = terms.divisor / terms.factor;
    Bits wrong = 0;
    for (Index at = 0; at < count; ++at) {
        const auto value = load<Float>(floats + at * static_cast<Index>(sizeof(Float)));
        Float guess = (value - terms.offset) * steps + Float{0.5};
        guess = guess < 255 ? guess : 255;  // and so is a NaN
        guess = guess > 0 ? guess : 0;
        const int byte = static_cast<int>(guess);
        bytes[at] = static_cast<Byte>(byte);
        wrong |= std::bit_cast<Bits>(terms.value(byte)) ^ std::bit_cast<Bits>(value);
    }
    return wrong == 0;
}

template <class Float>
void widen_as(Terms<Float> terms, const Byte* __restrict bytes, Index count, Byte* __restrict floats) {
    for (Index at = 0; at < count; ++at) {
        store(floats + at * static_cast<Index>(sizeof(Float)), terms.value(bytes[at]));
    }
}

template <bool TOGETHER>
[[gnu::always_inline]] inline void weave_as(const Byte* __restrict from, Index size, Index depth, Index unit,
                                            Byte* __restrict to) {
    const Index units = size / (depth * unit);
    for (Index at = 0; at < units; ++at) {
        for (Index frame = 0; frame < depth; ++frame) {
            const Index woven = (at * depth + frame) * unit;
            const Index apart = (frame * units + at) * unit;
            copy_bytes(to + (TOGETHER ? woven : apart), from + (TOGETHER ? apart : woven), unit);
        }
    }
}

// With constants for the common cases, the compiler turns the small copies into moves and shuffles.
template <bool TOGETHER>
void weave(const Byte* from, Index size, Index depth, Index unit, Byte* to) {
    if (unit == 1 && depth == 3) {
        (TOGETHER ? colours::to_pixels : colours::to_planes)(from, size, to);
    } else if (unit == 1 && depth == 4) {
        weave_as<TOGETHER>(from, size, 4, 1, to);
    } else if (unit == 1) {
        weave_as<TOGETHER>(from, size, depth, 1, to);
    } else if (unit == 3) {
        weave_as<TOGETHER>(from, size, depth, 3, to);
    } else if (unit == 4) {
        weave_as<TOGETHER>(from, size, depth, 4, to);
    } else {
        weave_as<TOGETHER>(from, size, depth, unit, to);
    }
}

}  // namespace

void narrow(const Scale& scale, const Byte* floats, Index count, Byte* bytes) {
    const bool is_exact = scale.float_size == 4 ? narrow_as(Terms<float>(scale), floats, count, bytes)
                                                : narrow_as(Terms<double>(scale), floats, count, bytes);
    if (!is_exact) {
        throw Misfit();
    }
}

void widen(const Scale& scale, const Byte* bytes, Index count, Byte* floats) {
    if (scale.float_size == 4) {
        widen_as(Terms<float>(scale), bytes, count, floats);
    } else {
        widen_as(Terms<double>(scale), bytes, count, floats);
    }
}

void separate(const Byte* woven, Index size, Index depth, Index unit, Byte* frames) {
    weave<false>(woven, size, depth, unit, frames);
}

void interleave(const Byte* frames, Index size, Index depth, Index unit, Byte* woven) {
    weave<true>(frames, size, depth, unit, woven);
}

bool slides(std::span<const Byte> before, const Byte* after, Index span, Index shift) {
    for (Index at = 0; at < std::ssize(before); at += span) {
        if (!same_bytes(before.data() + at + shift, after + at, span - shift)) {
            return false;
        }
    }
    return true;
}

void Layout::split(const Byte* observation, Byte* stack, Byte* spare) const {
    if (scale) {
        narrow(*scale, observation, stack_size(), is_woven() ? spare : stack);
    }
    if (is_woven()) {
        separate(scale ? spare : observation, stack_size(), depth, unit, stack);
    } else if (!scale) {
        copy_bytes(stack, observation, stack_size());
    }
}

void Layout::join(const Byte* stack, Byte* observation, Byte* spare) const {
    if (is_woven()) {
        interleave(stack, stack_size(), depth, unit, spare);
    }
    if (scale) {
        widen(*scale, is_woven() ? spare : stack, stack_size(), observation);
    } else if (is_woven()) {
        copy_bytes(observation, spare, stack_size());
    }
}

}  // namespace replaybank
