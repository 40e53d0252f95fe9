#include "ring.h"

namespace replaybank {
namespace {

bool is_held(const EpisodeIndex& index, Index number, Index count) {
    return number >= std::max<Index>(count - index.capacity(), 0);
}

Index link_size(const Links& links) {
    return links.empty() ? 0 : links.long_ones.empty() ? 2 : 4;
}

void cut(const EpisodeIndex& index, Index stream, Index count) {
    if (is_held(index, index.newest[stream], count)) {
        Byte& mark = index.marks[index.newest[stream] % index.capacity()];
        mark |= (mark & ENDS) == 0 ? CUT : 0;
    }
    index.running[stream] = false;
}

}  // namespace

Index EpisodeIndex::link_size_for(Index first, std::span<const Index> streams) const {
    bool is_in_turn = links.empty();
    Index env = first % n_envs;
    Index oldest = first;
    for (const Index stream : streams) {
        is_in_turn = is_in_turn && stream == env;
        env = env + 1 < n_envs ? env + 1 : 0;
        if (is_held(*this, newest[stream], first)) {
            oldest = std::min(oldest, newest[stream]);
        }
    }
    if (is_in_turn) {
        return 0;
    }
    const Index reach = std::max(first + std::ssize(streams) - oldest, n_envs);
    const bool is_far = reach > Links::LONGEST_SHORT && capacity() > Links::LONGEST_SHORT;
    return std::max<Index>(is_far ? 4 : 2, link_size(links));
}

bool is_joined(const EpisodeIndex& index, const NewSteps& steps) {
    return !steps.streams.empty() && index.newest[steps.streams.back()] >= steps.first;
}

Joined join(const EpisodeIndex& index, const NewSteps& steps) {
    Joined joined;
    for (const Index stream : steps.cuts) {
        cut(index, stream, steps.first);
    }
    for (Index item = 0; item < std::ssize(steps.streams); ++item) {
        const Index number = steps.first + item;
        const Index stream = steps.streams[item];
        const Index before = index.newest[stream];
        bool begins = !index.running[stream];  // all that is known if the transition before is gone
        Index distance = 0;
        if (is_held(index, before, number)) {
            const Index slot = before % index.capacity();
            if (!steps.follows[item] && (index.marks[slot] & ENDS) == 0) {
                index.marks[slot] |= BROKEN;
                joined.broken += static_cast<Index>(steps.infers_first);
            }
            begins = (index.marks[slot] & ENDS) != 0;
            distance = number - before;
            index.links.set(slot, distance);
        }
        joined.has_followed |= steps.follows[item] && before != NONE;
        const Index slot = number % index.capacity();
        index.marks[slot] = steps.marks[item] | (steps.infers_first && begins ? FIRST : 0);
        index.links.set(slot, 0);
        index.back_links.set(slot, distance);
        index.newest[stream] = number;
        index.running[stream] = (steps.marks[item] & ENDS) == 0;
    }
    return joined;
}

bool has_room(const EpisodeIndex& index, const Commit& commit) {
    return is_joined(index, commit.steps) ||
           index.link_size_for(commit.steps.first, commit.steps.streams) == link_size(index.links);
}

Joined commit(const EpisodeIndex& index, const Commit& commit) {
    const NewSteps& steps = commit.steps;
    if (is_joined(index, steps)) {
        return {};
    }
    for (const ColumnValues& each : commit.columns) {
        each.column->write({steps.first % each.column->capacity(), std::ssize(steps.streams)}, each.values);
    }
    if (commit.priorities != nullptr) {
        commit.priorities->add(steps.first, std::ssize(steps.streams), commit.given_priorities);
    }
    return join(index, steps);
}

}  // namespace replaybank
