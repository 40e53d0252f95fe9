// Sums of rewards that have several entries, or whose steps have discounts of their own.
//
// A walk lists the steps of each sum. The caller takes their values from the columns, and `sum` adds them up.
#pragma once

#include <algorithm>
#include <vector>

#include "sampling/chain.h"

namespace replaybank::discounted {

// The steps of some sums, one sum after another.
struct Paths {
    std::vector<Index> steps;
    std::vector<Index> ends;   // for each sum, one past its last place in `steps`
    std::vector<Index> joins;  // for each, a later sum that goes on from there, or NONE
};

// Up to `most` steps from each of `numbers`. A sum stops where `n_step::follow` stops one.
inline Paths ahead(const Chain& chain, std::span<const Index> numbers, Index most) {
    Paths paths;
    for (Index number : numbers) {
        for (Index taken = 0; taken < most && number != NONE; ++taken) {
            if (taken > 0 && is_dead_end(chain.mark(number))) {
                break;
            }
            paths.steps.push_back(number);
            number = chain.following(number);
        }
        paths.ends.push_back(std::ssize(paths.steps));
    }
    paths.joins.assign(numbers.size(), NONE);
    return paths;
}

// From each of `numbers`, which rise and differ, to its episode's end or to another of them. So no step is
// listed twice.
inline Paths to_end(const Chain& chain, std::span<const Index> numbers) {
    Paths paths;
    for (auto first = numbers.begin(); first != numbers.end(); ++first) {
        auto known = first + 1;
        Index join = NONE;
        for (Index number = *first; number != NONE && join == NONE;) {
            paths.steps.push_back(number);
            number = chain.following(number);
            if (known != numbers.end() && *known < number) {
                known = std::lower_bound(known, numbers.end(), number);
            }
            join = known != numbers.end() && *known == number ? known - numbers.begin() : NONE;
        }
        paths.ends.push_back(std::ssize(paths.steps));
        paths.joins.push_back(join);
    }
    return paths;
}

// Each has `width` entries for each step of some paths.
struct Values {
    Index width;
    std::span<const float> rewards;
    std::span<const float> discounts;  // none stands for ones
};

// Each has `width` entries for each sum.
struct Sums {
    std::span<double> rewards;    // They come with what follows a path that joins no other.
    std::span<double> discounts;  // the product over the path's own steps, with gamma for each
};

inline void sum(std::span<const Index> ends, std::span<const Index> joins, const Values& values, double gamma,
                const Sums& out) {
    constexpr double NEGLIGIBLE = 1e-200;  // Denormal numbers are slow.
    const Index width = values.width;
    for (Index item = std::ssize(ends) - 1; item >= 0; --item) {
        const Index start = item > 0 ? ends[item - 1] : 0;
        const Index rest = joins[item] == NONE ? item : joins[item];
        for (Index entry = 0; entry < width; ++entry) {
            double total = 0;
            double discount = 1;
            for (Index step = start; step < ends[item] && discount > 0; ++step) {
                const Index at = step * width + entry;
                total += discount * values.rewards[at];
                discount *= values.discounts.empty() ? gamma : gamma * values.discounts[at];
                discount = discount < NEGLIGIBLE ? 0 : discount;
            }
            total += discount > 0 ? discount * out.rewards[rest * width + entry] : 0;
            out.rewards[item * width + entry] = total;
            out.discounts[item * width + entry] = discount;
        }
    }
}

}  // namespace replaybank::discounted
