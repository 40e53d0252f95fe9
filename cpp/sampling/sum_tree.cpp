#include "sampling/sum_tree.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace replaybank {
namespace {

constexpr double INFINITE = std::numeric_limits<double>::infinity();
constexpr double SPARE_BITS = 1 << 24;  // a draw of noise, times this, still has a uniform fraction

// The child in which `rest` lies, which is reduced by the masses before it. Even if rounding carries it past
// the end, no empty child is taken.
template <class Mass>
Index descend(Index node, double& rest, const Mass& mass_of) {
    Index found = node * SumTree::FAN;
    for (Index child = node * SumTree::FAN; child < (node + 1) * SumTree::FAN; ++child) {
        if (const double mass = mass_of(child); mass > 0) {
            found = child;
            if (rest < mass) {
                break;
            }
            rest -= mass;
        }
    }
    return found;
}

}  // namespace

std::vector<Index> SumTree::level_starts(Index capacity) {
    std::vector<Index> starts{0};
    Index width = capacity;
    do {
        width = divide_up(width, FAN);
        starts.push_back(starts.back() + round_up(width, FAN));
    } while (width > 1);
    return starts;
}

// Work a node out from its children. Adding differences instead would let rounding errors pile up.
void SumTree::refresh(Index level, Index node) {
    Node result{0, INFINITE, 0};
    const auto take = [&](const Node& child) {
        result.sum += child.sum;
        result.least = std::min(result.least, child.sum != 0 ? child.least : INFINITE);
        result.most = std::max(result.most, child.most);
    };
    if (level == 0) {
        for (const double mass : leaves_.subspan(node * FAN, FAN)) {
            take({mass, mass, mass});
        }
    } else {
        for (const Node& child : nodes_.subspan(starts_[level - 1] + node * FAN, FAN)) {
            take(child);
        }
    }
    nodes_[starts_[level] + node] = result;
}

void SumTree::refresh_range(Index first_slot, Index last_slot) {
    Index first = first_slot;
    Index last = last_slot;
    for (Index level = 0; level < levels(); ++level) {
        first /= FAN;
        last /= FAN;
        for (Index node = first; node <= last; ++node) {
            refresh(level, node);
        }
    }
}

void SumTree::refresh_numbers(std::span<const Index> numbers) {
    std::vector<Index> nodes(numbers.size());
    std::transform(numbers.begin(), numbers.end(), nodes.begin(),
                   [&](Index n) { return modulo(n, capacity_); });
    Index width = capacity_;
    for (Index level = 0; level < levels(); ++level) {
        width = divide_up(width, FAN);
        if (width <= std::ssize(nodes)) {  // Near the root, there are fewer nodes than transitions.
            for (Index node = 0; node < width; ++node) {
                refresh(level, node);
            }
            continue;
        }
        for (Index& node : nodes) {
            node /= FAN;
            refresh(level, node);
        }
    }
}

void SumTree::add(Index first, Index count, std::span<const float> masses) {
    const auto highest = static_cast<float>(most() > 0 ? most() : 1);
    for (Index done = 0; done < count;) {
        const Index slot = (first + done) % capacity_;
        const Index size = std::min(count - done, capacity_ - slot);
        for (Index at = 0; at < size; ++at) {
            leaves_[slot + at] = masses.empty() ? highest : masses[done + at];
        }
        refresh_range(slot, slot + size - 1);
        done += size;
    }
}

bool SumTree::update(std::span<const Index> numbers, std::span<const double> priorities, Index oldest,
                     double alpha) {
    if (!std::all_of(priorities.begin(), priorities.end(), [](double p) { return p >= 0 && p <= HIGHEST; })) {
        return false;
    }
    for (std::size_t at = 0; at < numbers.size(); ++at) {
        if (numbers[at] >= oldest) {
            leaves_[numbers[at] % capacity_] =
                static_cast<float>(std::pow(std::max(priorities[at], LOWEST), alpha));
        }
    }
    refresh_numbers(numbers);
    return true;
}

void SumTree::draw(std::span<double> noise, std::span<Index> slots) const {
    const Index count = std::ssize(noise);
    // Each row gets a stratum at random (Fisher and Yates), from bits of its noise too low to choose a leaf.
    for (Index row = 0; row < count; ++row) {
        const double spread = noise[row] * SPARE_BITS;
        const double fraction = spread - static_cast<double>(static_cast<Index>(spread));
        const auto other = static_cast<Index>(fraction * static_cast<double>(row + 1));
        const double point =
            (static_cast<double>(row) + noise[row]) / static_cast<double>(count) * root().sum;
        noise[row] = noise[other];
        noise[other] = point;
        slots[row] = 0;
    }
    for (Index level = levels() - 1; level > 0; --level) {  // so that the batch's cache misses overlap
        const auto children = nodes_.subspan(starts_[level - 1]);
        for (Index row = 0; row < count; ++row) {
            slots[row] = descend(slots[row], noise[row], [&](Index child) { return children[child].sum; });
            if (level == 1) {
                prefetch(address_of(&leaves_[slots[row] * FAN]));
            }
        }
    }
    for (Index row = 0; row < count; ++row) {
        slots[row] = descend(slots[row], noise[row], [&](Index child) { return leaves_[child]; });
    }
}

void SumTree::weigh(std::span<const Index> slots, double beta, bool within_batch,
                    std::span<float> weights) const {
    double smallest = within_batch ? INFINITE : least();
    for (const Index slot : within_batch ? slots : slots.first(0)) {
        smallest = std::min<double>(smallest, leaves_[slot]);
    }
    for (std::size_t row = 0; row < slots.size(); ++row) {
        weights[row] = static_cast<float>(std::pow(smallest / leaves_[slots[row]], beta));
    }
}

}  // namespace replaybank
