#include "storage/segment_writer.h"

#include <algorithm>

#include "pool.h"

namespace replaybank {
namespace {

void encode(Encoder* encoder, TrackFrames& frames) {
    if (encoder != nullptr && !frames.is_full && !frames.waiting().empty()) {
        frames.done += encoder->encode(frames.waiting());
    }
}

}  // namespace

void SegmentWriter::add_track(Index number, Index lanes, Encoder* encoder) {
    tracks_.push_back({number, envs_, std::vector<Index>(lanes), encoder});
    envs_ += lanes;
}

// Repeats are found by comparing bytes with the environment's latest observation. They are never inferred
// from `done` flags, which a second `learn()` or an evaluation on the same environment would make untrue.
void SegmentWriter::find_new_frames(const NewObservations& observations, Track& track,
                                    TrackFrames& found) const {
    const Index size = layout_.stack_size();
    const Index frame_size = layout_.frame_size;
    const Index sides = std::ssize(observations.sides);
    const auto is_ours = [&](Index env) {
        return env >= track.first_env && env < track.first_env + std::ssize(track.tops);
    };
    const Index count = std::count_if(observations.envs.begin(), observations.envs.end(), is_ours);
    found.frames.reserve(count);
    if (!observations.sides.front().is_split || !observations.sides.back().is_split) {
        found.stacks = Scratch<Byte>((count * sides + 1) * size);
    }
    Byte* const spare = found.stacks.data();
    Index stacks = 0;

    for (Index item = 0; item < std::ssize(observations.envs); ++item) {
        const Index env = observations.envs[item];
        if (!is_ours(env)) {
            continue;
        }
        const Index lane = env - track.first_env;
        Index& top = track.tops[lane];
        if (top + 2 * layout_.depth > MAX_LANE_FRAMES) {
            found.is_full = true;
            return;
        }
        const auto ends = observations.ends.subspan(item * observations.ends_width, observations.ends_width);
        const Index old_top = top;
        const Byte* before = nullptr;
        for (Index side = 0; side < sides; ++side) {
            const Byte* stack = observations.sides[side].first + item * observations.sides[side].stride;
            if (!observations.sides[side].is_split) {
                Byte* split = spare + ++stacks * size;
                layout_.split(stack, split, spare);
                stack = split;
            }
            const auto begins_with_newest = [&](Index count) {
                return side == 0 ? observations.latest.leads_into(env, stack, count)
                                 : same_bytes(before + size - count * frame_size, stack, count * frame_size);
            };
            const bool is_same = begins_with_newest(layout_.depth);
            if (side == 0) {
                observations.follows[item] = is_same;
            }
            Index known = 0;
            if (top > 0 && is_same) {
                known = layout_.depth;
            } else if (top > 0 && begins_with_newest(layout_.depth - 1)) {
                known = layout_.depth - 1;
            }
            for (Index frame = known; frame < layout_.depth; ++frame) {
                found.frames.push_back({stack + frame * frame_size, lane});
            }
            top += layout_.depth - known;
            ends[side] = static_cast<std::uint16_t>(top);
            before = stack;
        }
        const Index place[2] = {lane, track.number};
        for (Index column = sides; column < observations.ends_width; ++column) {
            ends[column] = static_cast<std::uint16_t>(place[column - sides]);
        }
        observations.latest.advance(env, before, std::min(top - old_top, layout_.depth));
    }
}

std::vector<TrackFrames> SegmentWriter::append(const NewObservations& observations) {
    std::vector<TrackFrames> found(tracks_.size());
    const auto work = [&](Index number) {
        find_new_frames(observations, tracks_[number], found[number]);
        encode(tracks_[number].encoder, found[number]);
    };
    share(std::ssize(tracks_), std::ssize(tracks_), std::ref(work));
    return found;
}

void SegmentWriter::resume(std::span<TrackFrames> frames) {
    share(std::ssize(tracks_), std::ssize(tracks_),
          [&](Index number) { encode(tracks_[number].encoder, frames[number]); });
}

}  // namespace replaybank
