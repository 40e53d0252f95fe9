// Walking along episodes: for windows, sequences, goals, and the list of episodes.
#pragma once

#include <vector>

#include "sampling/chain.h"

namespace replaybank::walks {

// One offset of one of a window's lists. The first list is for observations.
struct Offset {
    Index steps;
    Index before;  // the offsets in earlier lists
    Index width;   // of its list
    Index column;  // its place there
};

// Each holds the lists one after another, and within a list, the items.
struct Spread {
    std::span<Index> numbers;  // the nearest transition inside; for the first list, the observation's place
    std::span<Index> slots;
    std::span<bool> masks;
    std::span<bool> is_terminal;  // for the first list alone
};

// `offsets` rise.
void spread(const Chain& chain, std::span<const Index> numbers, std::span<const Offset> offsets,
            bool pads_with_zeros, const Spread& out);

// The oldest held transition of each one's episode, and the steps from there. `numbers` rise.
void locate(const Chain& chain, std::span<const Index> numbers, std::span<Index> firsts,
            std::span<Index> distances);

// The transition so many steps on in the episode, counted modulo the steps that it has left.
Index wrapped_future(const Chain& chain, Index number, Index steps);

// A step of a sequence is named by the place of its observation: `2 * number` for a transition, and
// `2 * number + 1` for the closing step that follows the last transition of an episode.
struct SequenceRule {
    bool crosses_episodes;
    std::span<const Index> members;  // that a sequence may cross into, rising; none stands for all
};

// Fill a row of `steps` for each start whose sequence fits, and give the number filled.
Index sequences(const Chain& chain, const SequenceRule& rule, std::span<const Index> starts, Index length,
                std::span<Index> steps);

// For each place from the oldest on, the length of the longest sequence from it, or 0 if it is no step.
void sequence_room(const Chain& chain, const SequenceRule& rule, std::span<std::uint32_t> room);

struct Span {
    Index first;
    Index last;
    Index length;
};

// Every episode that is held in whole or in part, in the order of their first transitions.
std::vector<Span> episodes(const Chain& chain);

// The steps from `first` to its episode's end, or 0 if the episode is in progress or was cut off in a copy.
Index finished_length(const Chain& chain, Index first);

// The transitions of a stream from `first` on.
void stream_from(const Chain& chain, Index first, std::span<Index> numbers);

// Fill in the stream of every transition held. Those that have no successor come with theirs.
void fill_streams(const Links& links, Index capacity, Index oldest, std::span<std::uint32_t> streams);

}  // namespace replaybank::walks
