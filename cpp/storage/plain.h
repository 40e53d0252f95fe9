// Observations that are too small to compress, each of which is stored once.
#pragma once

#include <vector>

#include "bytes.h"

namespace replaybank {

// Transition `n` has its observation in row `n % capacity` of `obs`. Its entry in `links` is the row of `obs`
// that equals its next observation, which is a later transition's; or else it is `~row`, for a row of
// `aside`.
class LinkedRows {
public:
    using Link = std::int32_t;

    // The first `count` transitions have been written.
    LinkedRows(Byte* obs, Byte* aside, std::span<Link> links, Index size, Index count);

    Index rows_aside() const { return rows_aside_; }
    Index spare_bytes() const { return static_cast<Index>(free_.capacity() * sizeof(Link)); }

    // For each of the new transitions from `first` on: the one whose next observation is its observation, or
    // NONE. That is looked for in its environment, whose last transition is in `newest`.
    void match(Index first, std::span<const Index> envs, std::span<const Index> newest, const Byte* obs,
               const Byte* next_obs, std::span<Index> before);

    // The same for transitions whose environments are not known. It is looked for among them.
    void match_within(Index first, const Byte* obs, const Byte* next_obs, std::span<Index> before);

    // After one of those, which allocate all that this needs.
    void append(Index first, const Byte* obs, const Byte* next_obs, std::span<const Index> before);

private:
    Index capacity() const { return std::ssize(links_); }
    void reserve(Index rows);
    void release(Index slot);

    Byte* obs_;
    Byte* aside_;
    std::span<Link> links_;
    Index size_;
    Index rows_aside_ = 0;     // the rows of `aside` after these have never been used
    std::vector<Link> free_;   // those before that are not in use
    std::vector<Index> last_;  // by environment, while several steps are matched: its last among them
};

// A store's arrays, for reading. With no `links`, `second` has the next observations, and else those aside.
struct PlainRows {
    const Byte* obs;
    const Byte* second;
    std::span<const LinkedRows::Link> links;
    Index capacity;
    Index size;
};

// Copy the observations at `count` places, which lie `stride` apart. A negative place gives zeros.
void take_rows(PlainRows rows, const Index* places, Index stride, Index count, Byte* out);

}  // namespace replaybank
