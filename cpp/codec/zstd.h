// The zstd codec, but for zstd itself, which Python calls.
//
// A record as long as a frame is the frame itself. A shorter one is a filter's code, then one zstd frame.
//
// A filter is a reversible rearrangement that makes a picture easier for zstd. Its code is a direction, plus
// RGB or not. With a direction, each byte has its neighbour on the left or above subtracted, modulo 256. With
// RGB, the frame's three thirds are then interleaved byte by byte.
//
// Two more codes stand alone, for a frame of at most 256 colours, in three planes or at three bytes a pixel.
// They give a palette of 256 three-byte colours, and then each pixel's place in it.
//
// The others are EDGES plus the bytes of a pixel. `edges.h` describes them.
#pragma once

#include "codec/edges.h"
#include "codec/request.h"

namespace replaybank::zstd {

constexpr Index PLAIN = 0;
constexpr Index LEFT = 1;
constexpr Index ABOVE = 2;
constexpr Index RGB = 4;
constexpr Index PLANE_PALETTE = 8;
constexpr Index PIXEL_PALETTE = 16;
constexpr Index EDGES = 32;
constexpr Index COLOURS = 256;

// The size of a filtered frame. For edges, it is the most that there can be.
constexpr Index filtered_size(Index filter, Index frame_size) {
    if (filter >= EDGES) {
        return edges::most_bytes(filter - EDGES, frame_size);
    }
    return filter >= PLANE_PALETTE ? 3 * COLOURS + frame_size / 3 : frame_size;
}

// Gives the number of bytes written, or NONE if the frame has too many colours for a palette.
Index apply_filter(Index filter, std::span<const Byte> frame, Index width, Byte* filtered);

// Whether the filter can have made these bytes from a frame of this size.
bool is_filtered(Index filter, std::span<const Byte> filtered, Index frame_size);

// Throws `std::invalid_argument` unless `is_filtered`.
void undo_filter(Index filter, std::span<const Byte> filtered, Index width, std::span<Byte> frame);

// The zstd frames that some requests need, in groups that stay in the cache when they are decompressed.
class Batch {
public:
    // Copy the request's raw frames, and list the others.
    void add(const Request& request);

    Index groups() const { return std::ssize(groups_); }
    Index packed_size(Index group) const { return groups_.at(group).packed_size; }
    Index filtered_size(Index group) const { return groups_.at(group).filtered_size; }

    // Write the group's zstd frames, one after another.
    void gather(Index group, Byte* packed) const;

    // Given what those decompress to, write the group's frames to the output.
    void finish_group(Index group, const Byte* filtered) const;

    // Call it after every group has been finished.
    void copy_twins() const;

private:
    struct Frame {
        std::span<const Byte> record;
        Index filtered_size;
        Index width;
        std::span<Byte> target;
    };

    struct Group {
        std::vector<Frame> frames;
        Index work = 0;  // about the bytes that undoing its filters touches
        Index packed_size = 0;
        Index filtered_size = 0;
    };

    struct Twin {
        const Byte* source;
        std::span<Byte> target;
    };

    std::vector<Group> groups_;
    std::vector<Twin> twins_;
};

}  // namespace replaybank::zstd
