// Adding observations to the open segment: finding which of their frames are new, and encoding those.
#pragma once

#include "codec/log.h"
#include "storage/latest.h"
#include "storage/layout.h"

namespace replaybank {

constexpr Index MAX_LANE_FRAMES = 0xFFFF;

// An observation for each of some transitions.
struct Side {
    const Byte* first;
    Index stride;
    bool is_split;  // whether they lie in memory as stacks already
};

// The observations of some transitions, and where the results go.
struct NewObservations {
    std::span<const Index> envs;
    std::span<const Side> sides;  // the observations, and perhaps the next ones
    LatestStacks& latest;
    std::span<bool> follows;  // whether an observation equals its environment's last
    // A row for each: the frame after each side's last; then, as far as there are columns, its lane and
    // track.
    std::span<std::uint16_t> ends;
    Index ends_width;
};

// One track's frames from a call of `append`.
struct TrackFrames {
    std::vector<NewFrame> frames;
    Index done = 0;
    bool is_full = false;  // a lane has as many frames as it may
    Scratch<Byte> stacks;  // what `frames` points into, unless that is the observations

    std::span<const NewFrame> waiting() const { return std::span(frames).subspan(done); }
};

// Consecutive environments share a track, so that tracks can be encoded side by side.
class SegmentWriter {
public:
    explicit SegmentWriter(const Layout& layout) : layout_(layout) {}

    // For the next so many environments. With no encoder, the track's frames are all left waiting.
    void add_track(Index number, Index lanes, Encoder* encoder);

    const Layout& layout() const { return layout_; }
    Index envs() const { return envs_; }

    // Frames are left waiting where a log needs more room. Throws `Misfit` if a float is not on the scale.
    std::vector<TrackFrames> append(const NewObservations& observations);

    // Go on with the frames that are waiting.
    void resume(std::span<TrackFrames> frames);

private:
    struct Track {
        Index number;
        Index first_env;
        std::vector<Index> tops;  // the frames in each lane, with those that are waiting
        Encoder* encoder;
    };

    void find_new_frames(const NewObservations& observations, Track& track, TrackFrames& found) const;

    Layout layout_;
    std::vector<Track> tracks_;
    Index envs_ = 0;
};

}  // namespace replaybank
