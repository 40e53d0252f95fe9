#include "sampling/sum_tree.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace replaybank {
namespace {

constexpr float INFINITE = std::numeric_limits<float>::infinity();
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

// Turn uniform `noise` into a point in each of as many equal strata from 0 to `total`. Each row gets a
// stratum at random (Fisher and Yates), from bits of its noise too low to choose a leaf.
void stratify(std::span<double> noise, double total) {
    const Index count = std::ssize(noise);
    for (Index row = 0; row < count; ++row) {
        const double spread = noise[row] * SPARE_BITS;
        const double fraction = spread - static_cast<double>(static_cast<Index>(spread));
        const auto other = static_cast<Index>(fraction * static_cast<double>(row + 1));
        const double point = (static_cast<double>(row) + noise[row]) / static_cast<double>(count) * total;
        noise[row] = noise[other];
        noise[other] = point;
    }
}

}  // namespace

bool GivenPriorities::holds(std::span<const double> priorities) const {
    return !wide.empty() || std::all_of(priorities.begin(), priorities.end(),
                                        [](double p) { return std::isnan(p) || static_cast<float>(p) == p; });
}

bool SumTree::are_in_range(std::span<const double> priorities) {
    return std::all_of(priorities.begin(), priorities.end(), [](double p) { return p >= 0 && p <= HIGHEST; });
}

float SumTree::mass_of(double priority) const {
    return static_cast<float>(std::pow(std::max(priority, LOWEST), alpha_));
}

SumTree::Node SumTree::node_of(Part part) const {
    if (part.level != LEAVES) {
        return nodes_[starts_[part.level] + part.node];
    }
    const float mass = leaves_[part.node];
    return {mass, mass, mass, given_.get(part.node)};
}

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
    Node result{0, INFINITE, 0, 0};
    const auto take = [&](const Node& child) {
        result.sum += child.sum;
        result.least = std::min(result.least, child.sum != 0 ? child.least : INFINITE);
        result.most = std::max(result.most, child.most);
        result.highest = std::max(result.highest, child.highest);
    };
    if (level == 0) {
        for (Index slot = node * FAN; slot < (node + 1) * FAN; ++slot) {
            take(node_of({LEAVES, slot}));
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

void SumTree::rescale(Index count, double alpha) {
    alpha_ = alpha;
    for (Index slot = 0; slot < count; ++slot) {
        leaves_[slot] = mass_of(given_.get(slot));
    }
    refresh_range(0, std::max<Index>(count, 1) - 1);
}

void SumTree::add(Index first, Index count, std::span<const double> priorities) {
    double highest = root().highest;
    float most = root().most;
    if (most == 0 && (priorities.empty() || std::isnan(priorities[0]))) {
        highest = 1;
        most = 1;
    }
    for (Index done = 0; done < count;) {
        const Index slot = (first + done) % capacity_;
        const Index size = std::min(count - done, capacity_ - slot);
        for (Index at = 0; at < size; ++at) {
            const bool is_given = !priorities.empty() && !std::isnan(priorities[done + at]);
            const double priority = is_given ? priorities[done + at] : highest;
            given_.set(slot + at, priority);
            leaves_[slot + at] = is_given ? mass_of(priority) : most;
            highest = std::max(highest, priority);
            most = std::max(most, leaves_[slot + at]);
        }
        refresh_range(slot, slot + size - 1);
        done += size;
    }
}

void SumTree::update(std::span<const Index> numbers, std::span<const double> priorities, Index oldest) {
    for (std::size_t at = 0; at < numbers.size(); ++at) {
        if (numbers[at] >= oldest) {
            const Index slot = numbers[at] % capacity_;
            given_.set(slot, priorities[at]);
            leaves_[slot] = mass_of(priorities[at]);
        }
    }
    refresh_numbers(numbers);
}

void SumTree::draw(std::span<double> noise, std::span<Index> slots) const {
    const Index count = std::ssize(noise);
    stratify(noise, root().sum);
    std::fill(slots.begin(), slots.end(), 0);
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

std::vector<SumTree::Part> SumTree::parts_of(Run run) const {
    std::vector<Part> parts;
    const auto take = [&](Part part) {
        if (node_of(part).sum > 0) {
            parts.push_back(part);
        }
    };
    const auto cover = [&](Index start, Index stop) {
        for (Index level = LEAVES; start < stop; ++level) {
            while (start < stop && start % FAN != 0) {
                take({level, start++});
            }
            while (start < stop && stop % FAN != 0) {
                take({level, --stop});
            }
            start /= FAN;
            stop /= FAN;
        }
    };
    cover(run.first, std::min(run.first + run.count, capacity_));
    cover(0, run.first + run.count - capacity_);
    return parts;
}

void SumTree::draw(Run run, std::span<double> noise, std::span<Index> slots) const {
    const std::vector<Part> parts = parts_of(run);
    std::vector<double> bounds{0};
    for (const Part part : parts) {
        bounds.push_back(bounds.back() + node_of(part).sum);
    }
    stratify(noise, bounds.back());
    for (std::size_t row = 0; row < noise.size(); ++row) {
        const auto place = std::upper_bound(bounds.begin() + 1, bounds.end() - 1, noise[row]) - 1;
        double rest = noise[row] - *place;
        Part part = parts[place - bounds.begin()];
        while (part.level-- != LEAVES) {
            part.node =
                descend(part.node, rest, [&](Index child) { return node_of({part.level, child}).sum; });
        }
        slots[row] = part.node;
    }
}

double SumTree::total(Run run) const {
    double sum = 0;
    for (const Part part : parts_of(run)) {
        sum += node_of(part).sum;
    }
    return sum;
}

double SumTree::least(Run run) const {
    float smallest = INFINITE;
    for (const Part part : parts_of(run)) {
        smallest = std::min(smallest, node_of(part).least);
    }
    return smallest;
}

double SumTree::least(std::span<const Index> slots) const {
    float smallest = INFINITE;
    for (const Index slot : slots) {
        smallest = std::min(smallest, leaves_[slot]);
    }
    return smallest;
}

void SumTree::weigh(std::span<const Index> slots, double beta, double smallest,
                    std::span<float> weights) const {
    for (std::size_t row = 0; row < slots.size(); ++row) {
        weights[row] = static_cast<float>(std::pow(smallest / leaves_[slots[row]], beta));
    }
}

}  // namespace replaybank
