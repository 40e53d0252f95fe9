// Proportional prioritized replay (Schaul et al., 2016).
#pragma once

#include <vector>

#include "bytes.h"

namespace replaybank {

// For each slot, its priority as it was given: in floats, until one needs a double.
struct GivenPriorities {
    std::span<float> narrow;
    std::span<double> wide;

    double get(Index slot) const { return wide.empty() ? narrow[slot] : wide[slot]; }

    void set(Index slot, double priority) const {
        if (wide.empty()) {
            narrow[slot] = static_cast<float>(priority);
        } else {
            wide[slot] = priority;
        }
    }

    // NaN stands for a priority that is held already.
    bool holds(std::span<const double> priorities) const;
};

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
        float least;
        float most;
        double highest;  // of the priorities
    };

    // So many slots from `first` on, which may wrap round.
    struct Run {
        Index first;
        Index count;
    };

    static Index leaves_for(Index capacity) { return round_up(capacity, FAN); }
    static Index nodes_for(Index capacity) { return level_starts(capacity).back(); }
    static bool are_in_range(std::span<const double> priorities);

    // The arrays are of the sizes above, and begin as zeros. `given` is as long as `leaves`.
    SumTree(Index capacity, double alpha, std::span<float> given, std::span<float> leaves,
            std::span<Node> nodes)
        : given_{given, {}},
          capacity_(capacity),
          alpha_(alpha),
          leaves_(leaves),
          nodes_(nodes),
          starts_(level_starts(capacity)) {}

    Index capacity() const { return capacity_; }
    double alpha() const { return alpha_; }
    double total() const { return root().sum; }
    double total(Run run) const;
    double least() const { return root().least; }
    double least(Run run) const;
    double least(std::span<const Index> slots) const;

    // Call this after writing to the leaves.
    void refresh_numbers(std::span<const Index> numbers);

    // Work out the first `count` leaves from their priorities.
    void rescale(Index count, double alpha);

    // A new transition whose priority is NaN, or all if there are none, gets the highest that is held, or 1.
    void add(Index first, Index count, std::span<const double> priorities);

    // Numbers below `oldest` are skipped.
    void update(std::span<const Index> numbers, std::span<const double> priorities, Index oldest);

    // One slot from each of as many equal strata as `noise` has values, in random order. `noise` is uniform
    // from 0 to 1, and is used up.
    void draw(std::span<double> noise, std::span<Index> slots) const;
    void draw(Run run, std::span<double> noise, std::span<Index> slots) const;

    // Importance weights, scaled so that a mass of `smallest` has the weight 1.
    void weigh(std::span<const Index> slots, double beta, double smallest, std::span<float> weights) const;

protected:
    GivenPriorities given_;

private:
    static constexpr Index LEAVES = -1;  // as a level

    struct Part {
        Index level;
        Index node;
    };

    // Where each level begins, from the leaves' parents up, and where the last ends.
    static std::vector<Index> level_starts(Index capacity);

    Index levels() const { return std::ssize(starts_) - 1; }
    const Node& root() const { return nodes_[starts_[levels() - 1]]; }
    Node node_of(Part part) const;
    float mass_of(double priority) const;
    void refresh(Index level, Index node);
    void refresh_range(Index first_slot, Index last_slot);

    // The fewest nodes that have just these leaves under them, without the empty ones. A difference of sums
    // from the left would lose small masses beside large ones.
    std::vector<Part> parts_of(Run run) const;

    Index capacity_;
    double alpha_;
    std::span<float> leaves_;
    std::span<Node> nodes_;
    std::vector<Index> starts_;
};

}  // namespace replaybank
