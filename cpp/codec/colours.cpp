#include "codec/colours.h"

#include <algorithm>

#include "simd.h"

namespace replaybank::colours {
namespace {

Index error_bits(int error) {
    const auto wrapped = static_cast<unsigned>(error & 255);
    return static_cast<Index>(std::bit_width(std::min(wrapped, 256 - wrapped)));
}

// Roughly what a pixel costs, given the one `back` before it. Its channels lie `apart`.
Index pixel_bits(const Byte* pixel, Index apart, Index back, bool subtracts_green) {
    const int red = pixel[0] - pixel[-back];
    const int green = pixel[apart] - pixel[apart - back];
    const int blue = pixel[2 * apart] - pixel[2 * apart - back];
    const int shared = subtracts_green ? green : 0;
    return error_bits(red - shared) + error_bits(green) + error_bits(blue - shared);
}

void add_green(const Byte* __restrict picture, Index third, int sign, Byte* __restrict planes) {
    copy_bytes(planes + third, picture + third, third);
    for (const Index start : {Index{0}, 2 * third}) {
        for (Index at = 0; at < third; ++at) {
            planes[start + at] = static_cast<Byte>(picture[start + at] + sign * picture[third + at]);
        }
    }
}

void weave(const Byte* __restrict planes, Index third, bool adds_green, Byte* __restrict pixels) {
    const Byte mask = adds_green ? 255 : 0;
    for (Index at = 0; at < third; ++at) {
        const Byte green = planes[third + at];
        pixels[3 * at] = planes[at] + (green & mask);
        pixels[3 * at + 1] = green;
        pixels[3 * at + 2] = planes[2 * third + at] + (green & mask);
    }
}

}  // namespace

Kind guess(const Byte* frame, Index height, Index width) {
    const Index third = height * width / 3;
    Index bits[3] = {};
    for (Index number = 0; number < SAMPLES; ++number) {
        const Index at = 1 + sample_at(number, third - 1);
        bits[GREY] += pixel_bits(frame + at, third, 1, false);
        bits[PLANES] += pixel_bits(frame + at, third, 1, true);
        bits[PIXELS] += pixel_bits(frame + 3 * at, 1, 3, true);
    }
    Kind best = GREY;
    double least = 0.9 * static_cast<double>(bits[GREY]);
    for (const Kind kind : {PLANES, PIXELS}) {
        if (static_cast<double>(bits[kind]) < least && fits(kind, height, width)) {
            best = kind;
            least = static_cast<double>(bits[kind]);
        }
    }
    return best;
}

void split(Kind kind, const Byte* frame, Index size, Byte* picture) {
    const Index third = size / 3;
    if (kind == GREY) {
        copy_bytes(picture, frame, size);
    } else if (kind == PLANES) {
        add_green(frame, third, -1, picture);
    } else {
        to_planes(frame, size, picture);
        for (const Index start : {Index{0}, 2 * third}) {
            for (Index at = 0; at < third; ++at) {
                picture[start + at] -= picture[third + at];
            }
        }
    }
}

void join(Kind kind, const Byte* picture, Index size, Byte* frame) {
    if (kind == GREY) {
        copy_bytes(frame, picture, size);
    } else if (kind == PLANES) {
        add_green(picture, size / 3, 1, frame);
    } else {
        weave(picture, size / 3, true, frame);
    }
}

void to_pixels(const Byte* planes, Index size, Byte* pixels) {
    weave(planes, size / 3, false, pixels);
}

void to_planes(const Byte* pixels, Index size, Byte* planes) {
    const Index third = size / 3;
    Index at = 0;
    for (; at + simd::WIDTH <= third; at += simd::WIDTH) {
        simd::separate_channels(planes + at, third, pixels + 3 * at);
    }
    for (; at < third; ++at) {
        for (Index channel = 0; channel < 3; ++channel) {
            planes[channel * third + at] = pixels[3 * at + channel];
        }
    }
}

}  // namespace replaybank::colours
