// The one commit, which adds checked steps to a ring's columns, its episode index and its priorities.
#pragma once

#include "sampling/chain.h"
#include "sampling/sum_tree.h"
#include "table.h"

namespace replaybank {

// Where episodes begin and end. A stream is one source of consecutive steps, such as an environment.
struct EpisodeIndex {
    std::span<Byte> marks;
    Links links;
    Links back_links;
    std::span<Index> newest;  // each stream's last transition, or NONE
    std::span<bool> running;  // whether its episode goes on after that
    Index n_envs;

    Index capacity() const { return std::ssize(marks); }

    // The bytes that a link must have for transitions of these streams: 0, 2 or 4.
    Index link_size_for(Index first, std::span<const Index> streams) const;
};

// Transitions from number `first` on, one for each of `streams`.
struct NewSteps {
    Index first;
    std::span<const Index> streams;
    std::span<const Byte> marks;
    std::span<const bool>
        follows;        // whether the observation is the one that ended the stream's last transition
    bool infers_first;  // if not, `marks` have FIRST already
    std::span<const Index> cuts;  // the streams whose episodes end before these steps
};

struct Joined {
    Index broken = 0;           // the episodes that were found to be broken off
    bool has_followed = false;  // whether any step went on from an earlier one
};

// End the episodes of the `cuts`, and then join each step to its stream.
Joined join(const EpisodeIndex& index, const NewSteps& steps);

// Whether these steps have been joined already, as before an interrupt.
bool is_joined(const EpisodeIndex& index, const NewSteps& steps);

// The column must have room for them.
struct ColumnValues {
    Column* column;
    const Byte* values;
};

struct Commit {
    NewSteps steps;
    std::span<const ColumnValues> columns;
    SumTree* priorities;                       // or null
    std::span<const double> given_priorities;  // as `SumTree::add` takes them
};

// False if the links are too narrow for these steps.
bool has_room(const EpisodeIndex& index, const Commit& commit);

// There must be room. A repeat does nothing.
Joined commit(const EpisodeIndex& index, const Commit& commit);

}  // namespace replaybank
