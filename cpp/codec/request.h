// What a codec is asked to decode.
#pragma once

#include "codec/log.h"

namespace replaybank {

// The frames of one observation, which are consecutive in their lane.
struct Run {
    Index log;  // or NONE
    Index lane;
    Index end;  // the frame after the last
};

// A codec serves those runs of the items in `order` that are in logs of its own.
struct Request {
    std::span<const FrameLog* const> logs;
    Index largest_frame;
    std::span<const Run> runs;  // by item, and then by side
    Index sides;
    std::span<const Index> order;
    Byte* out;
    Index size;    // the bytes of a run
    Index stride;  // from one side's output to the next's

    const Run& run(Index item, Index side) const { return runs[item * sides + side]; }
    Byte* target(Index item, Index side) const { return out + side * stride + item * size; }

    template <class Log>
    const Log* log_of(const Run& run, Codec codec) const {
        const bool is_ours = run.log != NONE && logs[run.log]->codec == codec;
        return is_ours ? static_cast<const Log*>(logs[run.log]) : nullptr;
    }
};

// One frame of a request.
struct WantedFrame {
    Index lane;
    Index frame;
    Byte* target;
    const Byte* twin;  // where the output has this frame already, or null
};

// Call `serve(log, wanted)` for each of this codec's frames in the item whose `turn` it is. A frame's twin is
// looked for in the item's first side, or for that side, in the item before.
template <class Log, class Serve>
void for_each_frame(const Request& request, Codec codec, Index turn, const Serve& serve) {
    const Index item = request.order[turn];
    for (Index side = 0; side < request.sides; ++side) {
        const Run& run = request.run(item, side);
        const Log* log = request.log_of<Log>(run, codec);
        if (log == nullptr) {
            continue;
        }
        const Index other = side > 0 ? item : turn > 0 ? request.order[turn - 1] : NONE;
        const Run* earlier = other == NONE ? nullptr : &request.run(other, 0);
        const bool is_alike = earlier != nullptr && earlier->log == run.log && earlier->lane == run.lane;
        const Index depth = request.size / log->frame_size();
        for (Index position = 0; position < depth; ++position) {
            const Index there = is_alike ? position + run.end - earlier->end : NONE;
            const bool has_twin = there >= 0 && there < depth;
            serve(*log, WantedFrame{
                            .lane = run.lane,
                            .frame = run.end - depth + position,
                            .target = request.target(item, side) + position * log->frame_size(),
                            .twin = has_twin ? request.target(other, 0) + there * log->frame_size() : nullptr,
                        });
        }
    }
}

}  // namespace replaybank
