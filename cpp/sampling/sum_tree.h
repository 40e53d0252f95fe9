// Proportional prioritized replay (Schaul et al., 2016).
#pragma once

#include <vector>

#include "bytes.h"

namespace replaybank {

// A tree over a ring, in which transition `n` has the leaf `n % capacity`. A leaf holds a mass, which is
// `priority ** alpha`, or 0 for an empty slot.
class SumTree {
public:
    // A node's children fill one cache line of leaves, and a million leaves are five levels deep.
    static constexpr Index FAN = 16;
    // Priorities are held within these bounds, so that a zero can still be drawn and a float holds every
    // leaf.
    static constexpr double LOWEST = 1e-12;
    static constexpr double HIGHEST = 1e30;

    // What a node knows of the leaves under it.
    struct Node {
        double sum;
        double least;
        double most;
    };

    static Index leaves_for(Index capacity) { return round_up(capacity, FAN); }
    static Index nodes_for(Index capacity) { return level_starts(capacity).back(); }

    // Both arrays are of the sizes above, and begin as zeros.
    SumTree(Index capacity, std::span<float> leaves, std::span<Node> nodes)
        : capacity_(capacity), leaves_(leaves), nodes_(nodes), starts_(level_starts(capacity)) {}

    Index capacity() const { return capacity_; }
    double least() const { return root().least; }
    double most() const { return root().most; }

    // Call one of these after writing to the leaves.
    void refresh_range(Index first_slot, Index last_slot);
    void refresh_numbers(std::span<const Index> numbers);

    // With no `masses`, new transitions get the highest that is held, or 1.
    void add(Index first, Index count, std::span<const float> masses);

    // Numbers below `oldest` are skipped. False, with nothing changed, if a priority is out of range.
    bool update(std::span<const Index> numbers, std::span<const double> priorities, Index oldest,
                double alpha);

    // One slot from each of as many equal strata as `noise` has values, in random order. `noise` is uniform
    // from 0 to 1, and is used up.
    void draw(std::span<double> noise, std::span<Index> slots) const;

    // Importance weights, scaled so that the largest of these, or else of all the transitions', is 1.
    void weigh(std::span<const Index> slots, double beta, bool within_batch, std::span<float> weights) const;

private:
    // Where each level begins, from the leaves' parents up, and where the last ends.
    static std::vector<Index> level_starts(Index capacity);

    Index levels() const { return std::ssize(starts_) - 1; }
    const Node& root() const { return nodes_[starts_[levels() - 1]]; }
    void refresh(Index level, Index node);

    Index capacity_;
    std::span<float> leaves_;
    std::span<Node> nodes_;
    std::vector<Index> starts_;
};

}  // namespace replaybank
