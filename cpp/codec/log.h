// A log of frames as the codecs see it. Python owns its arrays, makes them larger, and checks those from
// files.
#pragma once

#include <vector>

#include "bytes.h"

namespace replaybank {

enum class Codec : Byte { tiles, matches, rice, raw, zstd, none };

// Frames of one size, in lanes. Entry `frame + 1` of a lane's index leads to that frame's record.
// A closed log's arrays may be mapped from a file, and are never written.
struct FrameLog {
    Codec codec;
    Index height;
    Index width;
    Index lanes;
    Index index_width;
    std::span<std::uint32_t> index;
    std::span<Byte> data;

    Index frame_size() const { return height * width; }
    std::span<std::uint32_t> entries(Index lane) const {
        return index.subspan(lane * index_width, index_width);
    }
};

// Index entries `frame` and `frame + 1` give the offsets of a record, from the start of its lane in `data`.
struct LaneLog : FrameLog {
    std::span<const Index> starts;  // of each lane, and the end of the last
};

// While it is open, its records lie apart from `data`, in the order of their arrival.
struct RecordLog : LaneLog {
    std::span<Index> addresses;  // laid out as the index; empty once it is closed

    std::span<const Byte> record(Index lane, Index frame) const {
        const auto offsets = entries(lane);
        const std::size_t size = offsets[frame + 1] - offsets[frame];
        if (addresses.empty()) {
            return data.subspan(starts[lane] + offsets[frame], size);
        }
        return {at_address(addresses[lane * index_width + frame]), size};
    }

    // Make the bytes at an address the record of the lane's next frame. The index has room for it.
    void enter(Index lane, Index address, Index size, std::span<Index> counts) const {
        const auto offsets = entries(lane);
        const Index frame = counts[lane];
        addresses[lane * index_width + frame] = address;
        offsets[frame + 1] = static_cast<std::uint32_t>(offsets[frame] + size);
        counts[lane] = frame + 1;
    }
};

// The unused end of the memory that an open log's records go into.
struct FreeSpace {
    Index address = 0;
    Index size = 0;
    Index wanted = 0;  // the size of a record that did not fit

    bool has(Index needed) {
        wanted = needed > size ? needed : 0;
        return wanted == 0;
    }

    // Gives the address of the copy.
    Index put(std::span<const Byte> record) {
        const Index start = address;
        if (!record.empty()) {
            copy_bytes(at_address(start), record.data(), std::ssize(record));
        }
        address += std::ssize(record);
        size -= std::ssize(record);
        return start;
    }
};

struct NewFrame {
    const Byte* pixels;
    Index lane;
};

// Adds frames to one open log. It never changes a byte that an earlier frame needs, so others may read
// meanwhile.
class Encoder {
public:
    virtual ~Encoder() = default;

    // Gives how many it has added. If that is not all, the log needs more room before the rest is given
    // again.
    virtual Index encode(std::span<const NewFrame> frames) = 0;

    // The memory that it holds.
    virtual Index nbytes() const { return 0; }

    std::span<Index> counts;  // the frames in each lane
    Index frame_size = 0;
};

template <class T>
Index held_bytes(const std::vector<T>& items) {
    return static_cast<Index>(items.capacity() * sizeof(T));
}

}  // namespace replaybank
