// Drawing from one of NumPy's bit generators, with the results of NumPy's own methods.
#pragma once

#include <algorithm>

#include "bytes.h"

namespace replaybank {

// NumPy's `bitgen_t`.
struct BitGenerator {
    void* state;
    std::uint64_t (*next_uint64)(void*);
    std::uint32_t (*next_uint32)(void*);
    double (*next_double)(void*);
    std::uint64_t (*next_raw)(void*);
};

// Each of these draws from 0 up to `high`, which is from 1 to 2**31. A single value takes nothing from
// `bits`.

// As `Generator.integers`, by Lemire's method.
inline Index draw_below(const BitGenerator& bits, Index high) {
    const auto range = static_cast<std::uint32_t>(high);
    if (range == 1) {
        return 0;
    }
    Word product = Word{bits.next_uint32(bits.state)} * range;
    if (static_cast<std::uint32_t>(product) < range) {
        const std::uint32_t threshold = -range % range;
        while (static_cast<std::uint32_t>(product) < threshold) {
            product = Word{bits.next_uint32(bits.state)} * range;
        }
    }
    return static_cast<Index>(product >> 32);
}

inline void draw_as_generator(const BitGenerator& bits, Index high, std::span<Index> drawn) {
    std::ranges::generate(drawn, [&] { return draw_below(bits, high); });
}

// As `np.random.randint`, which NumPy has promised never to change. Up to half of the draws are too high, so
// a branch on that would often be mispredicted.
inline void draw_as_randint(const BitGenerator& bits, Index high, std::span<Index> drawn) {
    const Word mask = std::bit_ceil(static_cast<Word>(high)) - 1;
    for (std::size_t done = 0; done < drawn.size();) {
        drawn[done] = high == 1 ? 0 : static_cast<Index>(bits.next_uint32(bits.state) & mask);
        done += static_cast<std::size_t>(drawn[done] < high);
    }
}

}  // namespace replaybank
