// The match codec, which copies runs of pixels from the same picture and from two earlier ones.
//
// A picture is a frame with the channels of each pixel side by side. Pictures are numbered in the order of
// their arrival, whatever their lane, and picture 0 is all zeros. Each has a record, and a `Link`.
//
// A record as long as a frame is the picture itself, and is called raw. Only a raw picture can be a key, so
// decoding a picture takes one chain of parents and no more.
//
// Any other record has 16-bit tokens at its end, the first token last, and their operands at its start. A
// token's bits 0-3 count pixels to take from the operands as they are. Bits 8-15 then count pixels to copy
// from elsewhere; a count of LONG + n stands for LONG * (n + 1). Bits 4-7, the kind, say from where: a
// source, and a displacement from the place that is being written. Fixed fields let the decoder run with
// almost no branch.
//
//     kind     source and displacement                    operand
//     0-3      those of one of the last four operands     none
//     4-7      PARENT or KEY: 0; ABOVE: -row; LEFT: -1    none
//     8-11     the same sources, near                     one byte
//     12-15    the same sources, far                      two bytes
//
// ABOVE and LEFT are both the picture itself, and such a copy may overlap its own result. `base` gives the
// displacement that an operand is added to. Tokens with an operand fill slots 0-3 in turn, which start as
// ABOVE.
//
// Saved buffers depend on these numbers: they never change.
#pragma once

#include <algorithm>

#include "codec/request.h"

namespace replaybank::matches {

// A kind's low two bits.
constexpr Index PARENT = 0;
constexpr Index KEY = 1;
constexpr Index ABOVE = 2;
constexpr Index LEFT = 3;
// Its high two. Below FIXED, it names a slot.
constexpr Index FIXED = 4;
constexpr Index NEAR_KINDS = 8;
constexpr Index FAR_KINDS = 12;
constexpr Index KINDS = 16;

constexpr Index MAX_LITERALS = 15;
constexpr Index LONG = 240;
constexpr Index MAX_LENGTH = LONG * (256 - LONG);
constexpr Index MAX_PIXEL = 4;   // bytes, so that one wide copy holds a token's literals
constexpr Index WIDE = 64;       // the bytes of a wide copy, which may read and write that far past its need
constexpr Index MAX_CHAIN = 64;  // coded pictures from any one back to the start of its chain

constexpr Index operand_size(Index kind) {
    return std::max<Index>((kind >> 2) - 1, 0);
}

constexpr Index source_of(Index kind) {
    return kind < FIXED ? ABOVE : kind & 3;
}

// A kind's displacement in pixels, before its operand is added.
constexpr Index base(Index kind, Index row) {
    const Index reach = Index{1} << 8 * operand_size(kind);
    if (source_of(kind) == LEFT) {
        return -reach;
    }
    return -(reach / 2) - (source_of(kind) == ABOVE ? row : 0);
}

constexpr Index length_of(Index code) {
    return code < LONG ? code : LONG * (code - LONG + 1);
}

struct Link {
    std::uint32_t parent;  // the number of an earlier picture, or 0 for none
    std::uint32_t key;
    std::uint32_t end;  // of its record
};

struct Form {
    Index pixel;  // in bytes
    bool is_planar;
    Index row;  // in pixels
};

// An index entry is a picture's number.
struct Log : FrameLog {
    std::span<Link> links;
    std::span<Index> addresses;  // of each record while the log is open; after that they lie in `data`
    Form form;

    std::span<const Byte> record(Index picture) const {
        const Index begin = links[picture - 1].end;
        const std::size_t size = links[picture].end - begin;
        return {addresses.empty() ? &data[begin] : at_address(addresses[picture]), size};
    }
};

// Decoded pictures stay on a few canvases, of which the least recently used is drawn over. So the frames of a
// stack or a sequence, whose chains overlap, decode each picture once.
class Canvases {
public:
    explicit Canvases(Index largest_frame);

    // A picture's pixels, which stay there until a few more have been drawn. Null for picture 0.
    const Byte* picture(const Log& log, Index number);

private:
    static constexpr Index MOST = 16;

    Byte* pixels(Index canvas) const { return memory_.data() + canvas * stride_ + WIDE; }
    const Byte* find(std::span<const Byte> record);

    Index count_;
    Index stride_;
    Scratch<Byte> memory_;
    const Byte* records_[MOST] = {};  // that each canvas shows
    Index last_used_[MOST] = {};
    Index clock_ = 0;
};

void decode(const Request& request);

// Whether every record of a closed log decodes within bounds. The links must be known to point backwards.
bool is_sound(const Log& log);

// Mark the pictures that those which are marked are coded against.
void mark_sources(std::span<const Link> links, std::span<bool> is_kept);

}  // namespace replaybank::matches
