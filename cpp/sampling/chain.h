// How transitions join into episodes, in the form that the samplers read.
#pragma once

#include "bytes.h"

namespace replaybank {

// Each transition has a byte of these marks. They are saved.
constexpr Byte FIRST = 1;       // the first transition of its episode
constexpr Byte TERMINATED = 2;  // as the environment said
constexpr Byte TRUNCATED = 4;
constexpr Byte CUT = 8;          // the caller said that what follows is unrelated
constexpr Byte BROKEN = 16;      // the environment's next observation was not this transition's `next_obs`
constexpr Byte UNFINISHED = 32;  // with CUT: it was cut when it was copied, so its episode is not whole
constexpr Byte NO_FINAL = 64;    // with DONE: there is no final observation, and `next_obs` repeats `obs`
constexpr Byte DONE = TERMINATED | TRUNCATED;
constexpr Byte ENDS = DONE | CUT | BROKEN;

// Whether the episode went on from this transition to an observation that is not known.
constexpr bool is_dead_end(Byte mark) {
    return (mark & (NO_FINAL | TERMINATED)) == NO_FINAL;
}

// For each slot, the distance to another transition of the same stream, or 0 for none. There are no links
// while the environments have all stepped together: the distance is then their number.
struct Links {
    static constexpr Index LONGEST_SHORT = 0xFFFF;

    std::span<std::uint16_t> short_ones;
    std::span<std::uint32_t> long_ones;

    bool empty() const { return short_ones.empty() && long_ones.empty(); }

    Index get(Index slot, Index otherwise) const {
        return !short_ones.empty() ? short_ones[slot] : !long_ones.empty() ? long_ones[slot] : otherwise;
    }

    void set(Index slot, Index distance) const {
        if (!short_ones.empty()) {
            short_ones[slot] = static_cast<std::uint16_t>(distance);
        } else if (!long_ones.empty()) {
            long_ones[slot] = static_cast<std::uint32_t>(distance);
        }
    }
};

// The transitions from `oldest` to `count`.
struct Chain {
    std::span<const Byte> marks;
    Links links;
    Links back_links;
    Index n_envs;
    Index oldest;
    Index count;
    Slots slot;

    Byte mark(Index number) const { return marks[slot(number)]; }

    // The same stream's next transition, or NONE.
    Index successor(Index number, Index its_slot) const {
        const Index step = links.get(its_slot, n_envs);
        return step > 0 && step < count - number ? number + step : NONE;
    }

    // The next transition of its episode, or NONE.
    Index following(Index number) const {
        const Index its_slot = slot(number);
        return (marks[its_slot] & ENDS) != 0 ? NONE : successor(number, its_slot);
    }

    // The transition before it in its episode, or NONE.
    Index preceding(Index number) const {
        const Index its_slot = slot(number);
        const Index step = back_links.get(its_slot, n_envs);
        if ((marks[its_slot] & FIRST) != 0 || step == 0 || step > number - oldest) {
            return NONE;
        }
        return (mark(number - step) & ENDS) != 0 ? NONE : number - step;
    }
};

}  // namespace replaybank
