// Following transitions for up to so many steps, for the rewards and flags of an n-step target.
#pragma once

#include "sampling/chain.h"
#include "table.h"

namespace replaybank::n_step {

struct Rule {
    Index steps;
    Byte stops;                     // the marks that end a sum
    std::span<const Index> limits;  // for each transition, fewer steps; or none
    std::span<const float> powers;  // of gamma, from 0 to `steps`
};

// Each has an entry for each transition.
struct Outcomes {
    std::span<Index> places;     // two: of its observation, and of its last step's next observation
    std::span<Index> slots;      // of its first step
    std::span<float> rewards;    // `steps` of them, with zeros after the last step
    std::span<float> terminal;   // 1 if its last step terminated
    std::span<float> discounts;  // gamma to the power of its steps
    std::span<Byte> endings;     // its last step's marks, without FIRST
};

// A sum also stops at the newest step, and before a dead end. A negative number stands for a slot that has
// not been written.
// The structs are copies, since for all that the compiler knows, a write of a byte could change the
// originals.
template <class Reward>
[[gnu::always_inline]] inline void follow_each(Chain chain, std::span<const Reward> rewards,
                                               std::span<const Index> numbers, Rule rule, Outcomes out) {
    for (Index item = 0; item < std::ssize(numbers); ++item) {
        Index number = numbers[item];
        Index slot = chain.slot(number);
        const Index limit = rule.limits.empty() ? rule.steps : std::min(rule.limits[item], rule.steps);
        const auto taken = out.rewards.subspan(item * rule.steps, rule.steps);
        out.slots[item] = slot;
        out.places[2 * item] = std::max(2 * number, NONE);
        Index steps = 0;
        while (true) {
            taken[steps++] = rewards[slot];
            const bool stops = steps >= limit || (chain.marks[slot] & rule.stops) != 0 || number < 0;
            const Index next = stops ? NONE : chain.successor(number, slot);
            if (next == NONE) {
                break;
            }
            const Index next_slot = chain.slot(next);
            if (is_dead_end(chain.marks[next_slot])) {
                break;
            }
            number = next;
            slot = next_slot;
        }
        std::fill(taken.begin() + steps, taken.end(), 0.0F);
        out.places[2 * item + 1] = std::max(2 * number + 1, NONE);
        out.terminal[item] = static_cast<float>((chain.marks[slot] & TERMINATED) != 0);
        out.discounts[item] = rule.powers[steps];
        out.endings[item] = chain.marks[slot] & ~FIRST;
    }
}

template <class Reward>
void follow(const Chain& chain, std::span<const Reward> rewards, std::span<const Index> numbers,
            const Rule& rule, const Outcomes& out) {
    if (rule.steps == 1) {  // With that as a constant, the inner loop is compiled away.
        follow_each(chain, rewards, numbers, {1, rule.stops, {}, rule.powers}, out);
    } else {
        follow_each(chain, rewards, numbers, rule, out);
    }
}

// Each has an entry for each transition.
struct Returns {
    std::span<double> sums;
    std::span<Index> lasts;  // the last transition of its episode that is held
};

// Sum the rewards from each of `numbers`, which rise, to its episode's end. Gives the steps that it walked: a
// walk that meets a later one of `numbers` takes over its answer. `final_rewards` is by slot, or empty.
template <class Reward>
Index sum_to_end(const Chain& chain, std::span<const Reward> rewards, std::span<const float> final_rewards,
                 std::span<const Index> numbers, double gamma, const Returns& out) {
    constexpr double NEGLIGIBLE = 1e-200;  // Denormal numbers are slow.
    Index walked = 0;
    for (Index item = std::ssize(numbers) - 1; item >= 0; --item) {
        auto known = numbers.begin() + item + 1;
        Index number = numbers[item];
        double sum = 0;
        double discount = 1;
        while (true) {
            if (known != numbers.end() && *known < number) {
                known = std::lower_bound(known, numbers.end(), number);
            }
            if (known != numbers.end() && *known == number) {
                sum += discount * out.sums[known - numbers.begin()];
                number = out.lasts[known - numbers.begin()];
                break;
            }
            const Index slot = chain.slot(number);
            sum += discount * rewards[slot];
            discount = discount < NEGLIGIBLE ? 0 : discount * gamma;
            ++walked;
            const Index next = (chain.marks[slot] & ENDS) != 0 ? NONE : chain.successor(number, slot);
            if (next == NONE) {
                const bool has_final = !final_rewards.empty() && (chain.marks[slot] & CUT) != 0;
                sum += has_final ? discount * final_rewards[slot] : 0;
                break;
            }
            number = next;
        }
        out.sums[item] = sum;
        out.lasts[item] = number;
    }
    return walked;
}

}  // namespace replaybank::n_step
