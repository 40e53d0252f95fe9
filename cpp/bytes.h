// The basic types, and loads and stores that need no alignment.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>

namespace replaybank {

static_assert(std::endian::native == std::endian::little, "The formats are read as little-endian words.");
static_assert(sizeof(void*) == 8, "Addresses are kept in arrays of 64-bit numbers.");

using Byte = std::uint8_t;
using Word = std::uint64_t;
using Index = std::int64_t;  // Sizes are signed too, so that no arithmetic mixes the two.

constexpr Index NONE = -1;
constexpr Index CACHE_LINE = 64;

template <class T>
T load(const void* from) {
    T value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

template <class T>
void store(void* to, T value) {
    std::memcpy(to, &value, sizeof value);
}

inline void copy_bytes(void* to, const void* from, Index size) {
    std::memcpy(to, from, static_cast<std::size_t>(size));
}

// For rows, which are often so short that a call of memcpy would take longer than the copy.
inline void copy_row(Byte* to, const Byte* from, Index size) {
    if (size >= 8 && size <= 32) {
        for (Index at = 0; at < size - 8; at += 8) {
            store(to + at, load<Word>(from + at));
            asm volatile("");  // or the loop becomes that call again
        }
        store(to + size - 8, load<Word>(from + size - 8));
    } else {
        copy_bytes(to, from, size);
    }
}

inline void clear_bytes(void* to, Index size) {
    std::memset(to, 0, static_cast<std::size_t>(size));
}

inline bool same_bytes(const void* left, const void* right, Index size) {
    return std::memcmp(left, right, static_cast<std::size_t>(size)) == 0;
}

inline bool is_blank(const Byte* bytes, Index size) {
    return bytes[0] == 0 && same_bytes(bytes, bytes + 1, size - 1);
}

// Addresses are for what pointers may not do: lie outside an array, or be subtracted across two.
inline Index address_of(const void* pointer) {
    return reinterpret_cast<std::intptr_t>(pointer);
}

inline Byte* at_address(Index address) {
    return reinterpret_cast<Byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

// Start loading a cache line. Any address is safe.
inline void prefetch(Index address) {
    __builtin_prefetch(at_address(address));
    asm volatile("");  // Without this, GCC drops every call of a function that only prefetches.
}

constexpr Index divide_up(Index count, Index step) {
    return (count + step - 1) / step;
}

constexpr Index round_up(Index count, Index step) {
    return divide_up(count, step) * step;
}

// The remainder from 0 up, also of a negative number.
constexpr Index modulo(Index number, Index divisor) {
    const Index rest = number % divisor;
    return rest < 0 ? rest + divisor : rest;
}

// Gives `modulo(number, capacity)`, with no division for the numbers within a lap of `near`.
class Slots {
public:
    Slots() = default;
    Slots(Index capacity, Index near) : capacity_(capacity), lap_(near - modulo(near, capacity)) {}

    Index operator()(Index number) const {
        Index slot = number - lap_;
        slot += capacity_ * (static_cast<Index>(slot < 0) - static_cast<Index>(slot >= capacity_));
        return static_cast<Word>(slot) < static_cast<Word>(capacity_) ? slot : modulo(number, capacity_);
    }

private:
    Index capacity_ = 1;
    Index lap_ = 0;
};

// Working memory that is not cleared first.
template <class T>
class Scratch {
public:
    Scratch() = default;
    explicit Scratch(Index count) : items_(new T[static_cast<std::size_t>(count)]) {}

    T* data() const { return items_.get(); }

private:
    std::unique_ptr<T[]> items_;
};

}  // namespace replaybank
