// Finding the frames of observations, across segments.
//
// An observation is named by its place, which is `2 * number + side`. A negative place reads as zeros.
#pragma once

#include <algorithm>

#include "codec/request.h"

namespace replaybank {

struct SegmentRows {
    Index first;                          // the number of its first transition
    std::span<const std::uint16_t> ends;  // as `NewObservations::ends`
    Index ends_width;
    Index first_log;  // among those of all the segments
    Index lanes;      // with no column for it, a transition's lane is its number modulo this
};

class Locator {
public:
    Locator(std::vector<SegmentRows> segments, Index sides) : segments_(std::move(segments)), sides_(sides) {}

    // Gives false if a place is in no segment, or is of a transition from `count` on.
    bool locate(std::span<const Index> places, Index count, std::span<Run> runs) const {
        for (std::size_t at = 0; at < places.size(); ++at) {
            if (places[at] < 0) {
                runs[at] = {NONE, 0, 0};
                continue;
            }
            const Index number = places[at] >> 1;
            const Index side = places[at] & 1;
            const SegmentRows& segment = segment_of(number);
            const Index start = (number - segment.first) * segment.ends_width;
            if (number >= count || side >= sides_ || start < 0 || start >= std::ssize(segment.ends)) {
                return false;
            }
            const auto ends = segment.ends.subspan(start, segment.ends_width);
            runs[at] = {
                .log = segment.first_log + (segment.ends_width > sides_ + 1 ? ends[sides_ + 1] : 0),
                .lane = segment.ends_width > sides_ ? ends[sides_] : number % segment.lanes,
                .end = ends[side],
            };
        }
        return true;
    }

    // List the items roughly by age. Neighbours in time look alike, and share what is in the cache.
    // It is a counting sort, into as many buckets as there are items.
    void sort_roughly(std::span<const Index> places, Index count, std::span<Index> order) const {
        const Index items = std::ssize(order);
        const Index columns = items > 0 ? std::ssize(places) / items : 0;
        const Index low = 2 * segments_.front().first;
        const double scale = static_cast<double>(items) / static_cast<double>(2 * count - low + 1);
        const auto bucket = [&](Index item) {
            const auto age = static_cast<double>(std::max<Index>(places[item * columns] - low, 0));
            return std::min(static_cast<Index>(age * scale), items - 1);
        };
        std::vector<Index> starts(items + 1);
        for (Index item = 0; item < items; ++item) {
            ++starts[bucket(item) + 1];
        }
        for (Index at = 1; at < items; ++at) {
            starts[at] += starts[at - 1];
        }
        for (Index item = 0; item < items; ++item) {
            order[starts[bucket(item)]++] = item;
        }
    }

private:
    // A binary search with no branch to mispredict.
    const SegmentRows& segment_of(Index number) const {
        Index found = 0;
        for (Index span = std::ssize(segments_); span > 1; span -= span / 2) {
            found += span / 2 * static_cast<Index>(segments_[found + span / 2].first <= number);
        }
        return segments_[found];
    }

    std::vector<SegmentRows> segments_;
    Index sides_;
};

}  // namespace replaybank
