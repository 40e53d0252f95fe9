// Where the records of a `LaneLog` lie, from its index alone.
#pragma once

#include <algorithm>

#include "bytes.h"

namespace replaybank {

struct LaneIndex {
    std::span<const std::uint32_t> entries;  // lane after lane
    Index width;
    std::uint32_t mask;  // the bits of an entry that hold its offset

    // Where a frame's record begins, from the start of its lane.
    Index offset(Index lane, Index frame) const { return entries[lane * width + frame] & mask; }

    // Whether no offset is below the one before, in lanes of so many frames.
    bool is_rising(std::span<const Index> counts) const {
        const auto masked = [this](std::uint32_t entry) { return entry & mask; };
        for (Index lane = 0; lane < std::ssize(counts); ++lane) {
            if (!std::ranges::is_sorted(entries.subspan(lane * width, counts[lane] + 1), {}, masked)) {
                return false;
            }
        }
        return true;
    }
};

}  // namespace replaybank
