// Arrays of numbers whose type is known only when the program runs, and conversions between them.
#pragma once

#include "bytes.h"

namespace replaybank {

struct NumberType {
    enum class Kind : char { boolean = 'b', signed_whole = 'i', unsigned_whole = 'u', real = 'f' };

    Kind kind;
    Index size;  // in bytes

    bool operator==(const NumberType&) const = default;

    // NumPy's half and long double are only ever copied.
    bool is_convertible() const { return kind != Kind::real || size == 4 || size == 8; }
};

struct Numbers {
    Byte* bytes;
    NumberType type;
    Index count;

    Numbers part(Index first, Index length) const { return {bytes + first * type.size, type, length}; }
};

// Copy `from` to the start of `to`. Types that differ must be convertible, and `from` must fit `to`.
void convert(const Numbers& from, const Numbers& to);

// Whether `type` holds every value exactly, the sign of a zero included.
bool fits(const Numbers& values, NumberType type);

// The same, but a real number may be rounded to a narrower real, if it stays finite.
bool fits_rounded(const Numbers& values, NumberType type);

// Whether each whole number lies from its `low` to its `high`. The bounds repeat if there are fewer.
bool in_range(const Numbers& values, std::span<const Index> low, std::span<const Index> high);

}  // namespace replaybank
