// A filter for pixels that are whole values of 2, 4 or 8 bytes, as depth and the numbers of objects are.
//
// The pixels are one sequence of numbers, with a zero before it. An edge is a pixel that differs from the one
// before. The result has three parts:
// - a bit for each pixel, from the lowest up, that is set at an edge;
// - a byte for each edge: that difference, with 0, -1, 1, -2 ... as 0, 1, 2, 3 ..., or 255 if that is less;
// - the whole number for each 255: all their lowest bytes first, then all the next ones, and so on.
#pragma once

#include "bytes.h"

namespace replaybank::edges {

constexpr Index most_bytes(Index pixel, Index frame_size) {
    return divide_up(frame_size / pixel, 8) + frame_size / pixel + frame_size;
}

// Gives the number of bytes written, of the `most_bytes` that there must be room for.
Index apply(Index pixel, std::span<const Byte> frame, Byte* filtered);

// Whether the three parts have the lengths that they imply.
bool is_whole(Index pixel, std::span<const Byte> filtered, Index frame_size);

// `filtered` must be whole.
void undo(Index pixel, std::span<const Byte> filtered, std::span<Byte> frame);

}  // namespace replaybank::edges
