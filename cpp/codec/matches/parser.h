// Turning a picture into tokens: at each place, the copy that saves the most bytes.
#pragma once

#include "codec/matches/format.h"

namespace replaybank::matches {

constexpr Index LONG_SAMPLE = 24;  // bytes
constexpr Word GOLDEN_RATIO = 0x9E3779B97F4A7C15;
constexpr Word MIXER = 0x2545F4914F6CDD1D;

inline Word long_hash(const Byte* sample) {
    return load<Word>(sample) * GOLDEN_RATIO + load<Word>(sample + 8) * MIXER +
           load<Word>(sample + 16) * 0xC2B2AE3D27D4EB4F;
}

struct Parsed {
    std::span<const Byte> record;  // the picture itself, if it did not shrink
    Index work;                    // of decoding it, in tokens
};

class Parser {
public:
    Parser(Index frame_size, const Form& form);

    // `parent` and `key` may be null. The record is valid until the next call.
    Parsed parse(const Byte* picture, const Byte* parent, const Byte* key);

private:
    static constexpr Index HASH_BITS = 14;
    static constexpr Index CANDIDATES = NEAR_KINDS + 2;  // the kinds with no operand, and two from hashes

    struct Origin {
        Index source;
        Index shift;
    };

    struct Match {
        Index kind = FIXED + LEFT;
        Index length = 0;
        Index shift = 0;
        bool overlaps = false;
    };

    void remember(Index source, Index begin, Index end);
    Match best_match(Index at);

    Index size_;
    Index pixels_;
    Form form_;
    Scratch<std::int32_t> hashes_;  // two tables; an entry is a place plus one, and then a source in two bits
    Scratch<Byte> record_;
    const Byte* sources_[4] = {};
    Origin origins_[CANDIDATES] = {};
};

}  // namespace replaybank::matches
