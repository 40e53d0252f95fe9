// Keeping rows of numbers in a narrower type, from which every bit comes back.
#pragma once

#include <vector>

#include "numbers.h"

namespace replaybank {

// Saved banks have these numbers. All but `plain`, which is the numbers' own type, go from narrow to wide.
enum class Packing : Byte { plain, bits, uint8, int8, int16, uint16, bfloat16, float16, int32, float32 };

constexpr Index PACKINGS = 10;
constexpr Index EVERY_PACKING = (1 << PACKINGS) - 1;  // as a set, which has a bit for each

// The functions take consecutive rows of `width` numbers. Zero bytes always stand for zeros.
struct Packer {
    Packing packing;
    Index row_size;  // in bytes, when packed
    bool (*fits)(const Byte* values, Index rows, Index width);
    void (*pack)(const Byte* values, Index rows, Index width, Byte* packed);
    void (*unpack)(const Byte* packed, Index rows, Index width, Byte* values);
};

// Those of the `allowed` packings that make such rows smaller, from narrow to wide, and then `plain`.
std::vector<Packer> packers_for(NumberType type, Index width, Index allowed = EVERY_PACKING);

}  // namespace replaybank
