// Listing the frames that some rows of a segment need, so that they can be merged into one lane.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "bytes.h"

namespace replaybank {

struct FrameRange {
    Index lane;
    Index start;
    Index stop;
};

struct FrameList {
    std::vector<Index> lanes;
    std::vector<Index> frames;
};

// `ends` has the frame after each side of each row. It is changed to count as if the list followed `held`
// frames of one lane. Gives nothing if that lane would then have over `most`.
inline std::optional<FrameList> needed_frames(std::span<const Index> lanes, Index depth,
                                              std::span<Index> ends, Index held, Index most) {
    FrameList needed;
    if (lanes.empty()) {
        return needed;
    }
    std::vector<FrameRange> runs;
    const std::size_t sides = ends.size() / lanes.size();
    std::vector<Index> current(*std::max_element(lanes.begin(), lanes.end()) + 1,
                               NONE);  // each lane's last run
    std::vector<Index> run_of_row(lanes.size());
    for (std::size_t row = 0; row < lanes.size(); ++row) {
        const Index start = ends[row * sides] - depth;
        const Index stop = ends[(row + 1) * sides - 1];
        Index& run = current[lanes[row]];
        if (run == NONE || start < runs[run].start || start > runs[run].stop) {
            run = std::ssize(runs);
            runs.push_back({lanes[row], start, stop});
        }
        runs[run].stop = std::max(runs[run].stop, stop);
        run_of_row[row] = run;
    }
    std::vector<Index> shifts;
    shifts.reserve(runs.size());
    for (const FrameRange& run : runs) {
        const Index first = held + std::ssize(needed.frames);
        if (first + run.stop - run.start > most) {
            return std::nullopt;
        }
        shifts.push_back(first - run.start);
        for (Index frame = run.start; frame < run.stop; ++frame) {
            needed.lanes.push_back(run.lane);
            needed.frames.push_back(frame);
        }
    }
    for (std::size_t at = 0; at < ends.size(); ++at) {
        ends[at] += shifts[run_of_row[at / sides]];
    }
    return needed;
}

}  // namespace replaybank
