// Each environment's last observation, which its next is compared with.
#pragma once

#include <algorithm>
#include <vector>

#include "bytes.h"

namespace replaybank {

// A new frame takes the place of its stack's oldest, so that the others need not move.
class LatestStacks {
public:
    // They begin as zeros.
    LatestStacks(Index envs, Index depth, Index frame_size)
        : depth_(depth), frame_size_(frame_size), frames_(envs * depth * frame_size), oldest_(envs) {}

    Index envs() const { return std::ssize(oldest_); }
    Index stack_size() const { return depth_ * frame_size_; }
    Index nbytes() const { return std::ssize(frames_) + envs() * static_cast<Index>(sizeof(Index)); }

    // Whether `stack` begins with the environment's newest `count` frames.
    bool leads_into(Index env, const Byte* stack, Index count) const {
        const Byte* own = &frames_[env * stack_size()];
        const Index start = wrapped(oldest_[env] + depth_ - count);
        const Index before_end = std::min(count, depth_ - start) * frame_size_;
        return same_bytes(own + start * frame_size_, stack, before_end) &&
               same_bytes(own, stack + before_end, count * frame_size_ - before_end);
    }

    // Make `stack` the environment's latest. Only its last `count` frames are new.
    void advance(Index env, const Byte* stack, Index count) {
        for (Index frame = depth_ - count; frame < depth_; ++frame) {
            Byte* target = &frames_[env * stack_size() + oldest_[env] * frame_size_];
            copy_bytes(target, stack + frame * frame_size_, frame_size_);
            oldest_[env] = wrapped(oldest_[env] + 1);
        }
    }

private:
    Index wrapped(Index frame) const { return frame < depth_ ? frame : frame - depth_; }

    Index depth_;
    Index frame_size_;
    std::vector<Byte> frames_;
    std::vector<Index> oldest_;
};

}  // namespace replaybank
