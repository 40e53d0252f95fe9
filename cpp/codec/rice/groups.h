// A picture as Rice codes, in groups of 32 bytes, each of which decodes in one vector register.
//
// A byte's residual is its difference from a prediction, folded so that 0, -1, 1, -2 ... become 0, 1, 2, 3
// ... A group is predicted from the byte before (LEFT), or else from a guide: the row above, or another
// picture. Its four-bit mode is LEFT or not, plus 0 if every residual is zero, or else `k + 1`.
//
// A code has three parts, each packed from the lowest bit up and padded to a whole byte: the low `k` bits of
// every residual; what remains of each, as that many zeros and then a one; and the modes. Groups of zeros
// take no room in the first two. Saved buffers depend on all this: it never changes.
#pragma once

#include "bytes.h"

namespace replaybank::rice {

constexpr Index GROUP = 32;
// The modes then take eight bytes, so no load of low bits passes the end of a code.
constexpr Index MIN_BYTES = 16 * GROUP;

// Every picture here is a whole number of groups long, and the byte before it is zero.

// Choose the mode of each group, and give the code's size in bits.
Index plan(const Byte* picture, const Byte* guide, std::span<Byte> modes);

// Write the code that `plan` chose, and give its size. `code` is twice as long as the picture.
Index write(const Byte* picture, const Byte* guide, std::span<const Byte> modes, std::span<Byte> code);

// Undo `write`. `spare` is a group longer than the picture.
void read(std::span<const Byte> code, Index groups, const Byte* guide, Byte* picture, Byte* spare);

// Whether `read` stays within bounds on this code.
bool is_sound(std::span<const Byte> code, Index groups);

}  // namespace replaybank::rice
