// The Rice codec, for shaded pictures. It codes a frame on its own, as a key, or against the earlier key that
// looks most like it.
//
// A key is a byte for its colours, then a code whose guide is the row above. A frame's record is a 16-bit key
// number, then a code whose guide is that key, or nothing if it equals the key. A frame of zeros has no
// record. So no frame takes more than two codes to read, and a view that comes back is cheap however long it
// was away.
#pragma once

#include <array>
#include <optional>

#include "codec/colours.h"
#include "codec/request.h"
#include "codec/rice/groups.h"

namespace replaybank::rice {

// All lanes share the keys.
struct Log : RecordLog {
    std::span<Byte> keys;
    std::span<std::uint32_t> key_ends;  // after a 0

    Index groups() const { return divide_up(frame_size(), GROUP); }
    std::span<const Byte> key(Index number) const {
        return keys.subspan(key_ends[number], key_ends[number + 1] - key_ends[number]);
    }
};

// How much of a log's arrays is in use.
struct Usage {
    Index keys = 0;
};

class Workspace;

class Encoder : public replaybank::Encoder {
public:
    Index encode(std::span<const NewFrame> frames) override;
    Index nbytes() const override { return held_bytes(thumbnails_); }

    // The size of a key that waits for room, or 0.
    Index wanted_key() const { return coded_ ? std::ssize(coded_->key) : 0; }

    Log log{};
    Usage* usage = nullptr;
    FreeSpace* space = nullptr;

private:
    using Thumbnail = std::array<Byte, colours::SAMPLES>;

    struct Coded {
        std::vector<Byte> record;
        std::vector<Byte> key;  // if it is a new one
        Thumbnail thumbnail;
    };

    Index nearest_key(const Thumbnail& thumbnail, colours::Kind kind) const;
    Coded code(const Byte* frame, Workspace& work) const;
    bool has_room(Index lane);
    void add_key();

    std::vector<Thumbnail> thumbnails_;  // of the newest keys
    std::optional<Coded> coded_;         // a frame that waits for room, so that it is not coded twice
};

void decode(const Request& request);

// Whether every key and record of a closed log has a sound code.
bool is_sound(const Log& log, std::span<const Index> counts);

}  // namespace replaybank::rice
