// Choosing a picture's parent and key, without decoding the candidates.
#pragma once

#include <array>

#include "codec/matches/parser.h"

namespace replaybank::matches {

// Size against speed: decoding a token once for each read of a frame is priced at so many bytes.
constexpr double TOKEN_PRICE = 0.25;

// It has one bit for each of a few hundred short runs of a picture's pixels. The runs are picked by their
// content and not their place, so the bits that two signatures share measure how much of one picture can be
// copied from the other, even if the scene has scrolled.
struct Signature {
    static constexpr Index RUNS = 512;  // about how many are picked

    std::array<Word, 32> bits{};
    Word digest = 0;  // a hash of the whole picture

    Signature() = default;
    Signature(const Byte* picture, Index size, Index pixel);

    Index shared_bits(const Signature& other) const;
};

// A recent picture that a new one may be coded against.
struct Source {
    Signature signature;
    Index picture = 0;
    Index work = 0;   // the tokens in its chain
    Index depth = 0;  // the coded pictures in its chain
    Index parent_entry = 0;
    Index lane_entry = 0;  // the one before it in its lane
};

struct Search {
    Signature wanted;
    Index frame_size;
    Index most_work;
    Index most_depth;
};

struct Choice {
    Index entry = 0;         // 0 for none
    double worth = 0;        // the bytes that it saves, net of the work of decoding it
    double most_saving = 0;  // what the best would save, if that work were free
};

// The newest sources. Their entries are numbered from 1.
class RecentSources {
public:
    // Of `kept` sources, so many of the newest are compared, besides the lane's own.
    RecentSources(Index searched, Index kept) : searched_(searched), kept_(std::max(searched, kept)) {}

    const Source& operator[](Index entry) const { return sources_[entry % kept_]; }
    Index nbytes() const { return held_bytes(sources_); }

    // Gives its entry.
    Index add(const Source& source);

    // The entry that best supplies the wanted bits. `own` is the lane's last.
    Choice best(const Search& search, Index own) const;

    static constexpr Index OWN_RECENT = 8;  // of the lane's own, which with many lanes lie further back

private:
    Index searched_;
    Index kept_;
    Index newest_ = 0;
    std::vector<Source> sources_{1};
};

}  // namespace replaybank::matches
