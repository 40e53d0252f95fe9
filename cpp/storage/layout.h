// How an observation splits into a stack of frames, and how floats that are bytes in disguise become bytes.
#pragma once

#include <optional>
#include <stdexcept>

#include "bytes.h"

namespace replaybank {

// A byte stands for `byte / divisor * factor + offset`, rounded to the float type after each step.
struct Scale {
    double divisor;
    double factor;
    double offset;
    Index float_size;  // 4 or 8
};

struct Misfit : std::runtime_error {
    Misfit() : std::runtime_error("A value is none of the 256 that a scale can hold.") {}
};

// Throws `Misfit` unless that loses nothing.
void narrow(const Scale& scale, const Byte* floats, Index count, Byte* bytes);
void widen(const Scale& scale, const Byte* bytes, Index count, Byte* floats);

// `woven` has a `unit` of bytes from each of `depth` frames in turn. `frames` has each frame's bytes
// together.
void separate(const Byte* woven, Index size, Index depth, Index unit, Byte* frames);
void interleave(const Byte* frames, Index size, Index depth, Index unit, Byte* woven);

// Whether, within every `span` bytes, `after` is `before` moved `shift` bytes towards the start.
bool slides(std::span<const Byte> before, const Byte* after, Index span, Index shift);

struct Layout {
    Index depth;
    Index frame_size;
    Index unit;  // the bytes of one frame that lie together in an observation
    std::optional<Scale> scale;

    Index stack_size() const { return depth * frame_size; }
    Index observation_size() const { return stack_size() * (scale ? scale->float_size : 1); }
    bool is_woven() const { return unit < frame_size && depth > 1; }
    bool is_verbatim() const { return !is_woven() && !scale; }

    // An observation as it is stored. `spare` is as large as the stack.
    void split(const Byte* observation, Byte* stack, Byte* spare) const;

    // Undo `split`. Without a scale, the stack lies where the observation is to be.
    void join(const Byte* stack, Byte* observation, Byte* spare) const;
};

}  // namespace replaybank
