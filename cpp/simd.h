// Vector operations, one register wide. Whatever differs between processors is in this file.
#pragma once

#include "bytes.h"

#ifdef __SSE2__
#include <immintrin.h>
#endif

namespace replaybank::simd {

// GCC sends a vector that is wider than a register through the stack.
#ifdef __AVX2__
constexpr Index WIDTH = 32;
#else
constexpr Index WIDTH = 16;
#endif

using Bytes [[gnu::vector_size(WIDTH)]] = Byte;
using SignedBytes [[gnu::vector_size(WIDTH)]] = std::int8_t;
using Words [[gnu::vector_size(WIDTH)]] = Word;

// Copy SIZE bytes, reading them all before writing any.
template <Index SIZE>
[[gnu::always_inline]] inline void move(Byte* to, const Byte* from) {
    static_assert(SIZE % WIDTH == 0);
    const auto first = load<Bytes>(from);
    if constexpr (SIZE > WIDTH) {
        move<SIZE - WIDTH>(to + WIDTH, from + WIDTH);
    }
    store(to, first);
}

// The place of the first byte that differs, or WIDTH.
inline Index first_difference(const Byte* left, const Byte* right) {
#if defined(__AVX2__)
    const auto same = _mm256_movemask_epi8(_mm256_cmpeq_epi8(load<__m256i>(left), load<__m256i>(right)));
    return std::countr_one(static_cast<std::uint32_t>(same));
#elif defined(__SSE2__)
    const auto same = _mm_movemask_epi8(_mm_cmpeq_epi8(load<__m128i>(left), load<__m128i>(right)));
    return std::countr_one(static_cast<std::uint32_t>(same));
#else
    const Word low = load<Word>(left) ^ load<Word>(right);
    const Word high = load<Word>(left + 8) ^ load<Word>(right + 8);
    return (low != 0 ? std::countr_zero(low) : 64 + std::countr_zero(high)) / 8;
#endif
}

// How many bytes agree from two places on. It reads no more than `most` at either.
inline Index common_bytes(const Byte* left, const Byte* right, Index most) {
    Index same = 0;
    for (; same + WIDTH <= most; same += WIDTH) {
        if (const Index found = first_difference(left + same, right + same); found < WIDTH) {
            return same + found;
        }
    }
    while (same < most && left[same] == right[same]) {
        ++same;
    }
    return same;
}

// One bit for each of 64 numbers, set where two lists differ.
inline Word differences(const std::uint32_t* left, const std::uint32_t* right) {
    Word same = 0;
#if defined(__AVX2__)
    for (int at = 0; at < 64; at += 8) {
        const __m256i equal = _mm256_cmpeq_epi32(load<__m256i>(left + at), load<__m256i>(right + at));
        same |= static_cast<Word>(_mm256_movemask_ps(_mm256_castsi256_ps(equal))) << at;
    }
#elif defined(__SSE2__)
    for (int at = 0; at < 64; at += 4) {
        const __m128i equal = _mm_cmpeq_epi32(load<__m128i>(left + at), load<__m128i>(right + at));
        same |= static_cast<Word>(_mm_movemask_ps(_mm_castsi128_ps(equal))) << at;
    }
#else
    for (int at = 0; at < 64; ++at) {
        same |= static_cast<Word>(left[at] == right[at]) << at;
    }
#endif
    return ~same;
}

inline Index sum(Bytes bytes) {
#if defined(__AVX2__)
    const __m256i parts = _mm256_sad_epu8(__m256i(bytes), _mm256_setzero_si256());
    const __m128i halves = _mm_add_epi64(_mm256_castsi256_si128(parts), _mm256_extracti128_si256(parts, 1));
    return _mm_cvtsi128_si64(halves) + _mm_extract_epi64(halves, 1);
#elif defined(__SSE2__)
    const auto parts = Words(_mm_sad_epu8(__m128i(bytes), _mm_setzero_si128()));
    return static_cast<Index>(parts[0] + parts[1]);
#else
    Index total = 0;
    for (int at = 0; at < WIDTH; ++at) {
        total += bytes[at];
    }
    return total;
#endif
}

// Each byte plus all that come before it, modulo 256.
inline Bytes running_sums(Bytes bytes) {
    for (const int shift : {8, 16, 32}) {
        bytes += Bytes(Words(bytes) << shift);
    }
#if defined(__AVX2__)
    constexpr Word ZEROS = 0x8080808080808080;
    constexpr Word SEVENTH = 0x0707070707070707;
    bytes += Bytes(_mm256_shuffle_epi8(__m256i(bytes), __m256i(Words{ZEROS, SEVENTH, ZEROS, SEVENTH})));
    const __m256i lasts = _mm256_shuffle_epi8(__m256i(bytes), _mm256_set1_epi8(15));
    return bytes + Bytes(_mm256_permute2x128_si256(lasts, lasts, 0x08));
#else
    return bytes + Bytes(Words{0, (Words(bytes)[0] >> 56) * 0x0101010101010101});
#endif
}

// Write two squares of 4 by 4 bytes side by side, in rows that lie `width` apart.
[[gnu::always_inline]] inline void store_side_by_side(Byte* to, Index width, const Byte* left,
                                                      const Byte* right) {
#ifdef __SSE2__
    const __m128i upper = _mm_unpacklo_epi32(load<__m128i>(left), load<__m128i>(right));
    const __m128i lower = _mm_unpackhi_epi32(load<__m128i>(left), load<__m128i>(right));
    store(to, _mm_castsi128_pd(upper)[0]);  // As doubles, they go straight from the register to memory.
    store(to + width, _mm_castsi128_pd(upper)[1]);
    store(to + 2 * width, _mm_castsi128_pd(lower)[0]);
    store(to + 3 * width, _mm_castsi128_pd(lower)[1]);
#else
    for (Index row = 0; row < 4; ++row) {
        const Word first = load<std::uint32_t>(left + 4 * row);
        const Word second = load<std::uint32_t>(right + 4 * row);
        store(to + row * width, first | second << 32);
    }
#endif
}

// Take the channels of WIDTH three-byte pixels apart, into planes that lie `apart`.
inline void separate_channels(Byte* planes, Index apart, const Byte* pixels) {
#ifdef __AVX2__
    // Each half of a register has 16 pixels. In the three parts, a channel's bytes never share a place.
    __m256i parts[3];
    for (Index part = 0; part < 3; ++part) {
        const Byte* from = pixels + 16 * part;
        parts[part] = _mm256_set_m128i(load<__m128i>(from + 48), load<__m128i>(from));
    }
    constexpr Bytes PLACES = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15,
                              0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
#pragma GCC unroll 3
    for (Byte channel = 0; channel < 3; ++channel) {
        __m256i mixed = _mm256_blendv_epi8(parts[0], parts[1], __m256i((PLACES + 16) % 3 == channel));
        mixed = _mm256_blendv_epi8(mixed, parts[2], __m256i((PLACES + 32) % 3 == channel));
        store(planes + channel * apart, _mm256_shuffle_epi8(mixed, __m256i((PLACES * 3 + channel) & 15)));
    }
#else
    for (Index pixel = 0; pixel < WIDTH; ++pixel) {
        for (Index channel = 0; channel < 3; ++channel) {
            planes[channel * apart + pixel] = pixels[3 * pixel + channel];
        }
    }
#endif
}

}  // namespace replaybank::simd
