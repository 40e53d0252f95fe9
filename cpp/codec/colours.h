// Rearranging the three channels of a colour frame.
#pragma once

#include "bytes.h"

namespace replaybank::colours {

// A frame is left as it is, is three planes, or has three bytes a pixel. The numbers are saved.
enum Kind : Byte { GREY, PLANES, PIXELS };

constexpr Index SAMPLES = 256;

// Places spread by the golden ratio, which falls in step with no width.
constexpr Index sample_at(Index number, Index size) {
    return (((number * 0x9E3779B9) & 0xFFFFFFFF) * size) >> 32;
}

constexpr bool fits(Index kind, Index height, Index width) {
    return kind == GREY || (kind == PLANES && height % 3 == 0) || (kind == PIXELS && width % 3 == 0);
}

// The kind under which a few samples of the frame cost least.
Kind guess(const Byte* frame, Index height, Index width);

// Make planes with little in common: red minus green, green, and blue minus green.
void split(Kind kind, const Byte* frame, Index size, Byte* picture);
void join(Kind kind, const Byte* picture, Index size, Byte* frame);

void to_pixels(const Byte* planes, Index size, Byte* pixels);
void to_planes(const Byte* pixels, Index size, Byte* planes);

}  // namespace replaybank::colours
