// Adding frames to a match log.
//
// Long chains are slow to read, and sources that are quick to read may be poor ones. Each lane adds up what
// both have cost it, as its regret. Once that passes the price of a raw picture, the next frame is stored
// raw.
#pragma once

#include "codec/matches/sources.h"

namespace replaybank::matches {

// How much of a log's arrays is in use.
struct Usage {
    Index pictures = 1;         // with picture 0
    Index amortized_bytes = 0;  // the payload, with each raw picture's cost spread over those that it serves
};

class Encoder : public replaybank::Encoder {
public:
    explicit Encoder(Index lanes);

    Index encode(std::span<const NewFrame> frames) override;
    Index nbytes() const override { return held_bytes(lanes_) + coded_.nbytes() + raw_.nbytes(); }

    Log log{};
    Usage* usage = nullptr;
    FreeSpace* coded_space = nullptr;
    FreeSpace* raw_space = nullptr;

private:
    struct Lane {
        Index last_coded = 0;  // an entry
        Index last_raw = 0;
        Index regret = 0;
    };

    // What a picture is to be coded against.
    struct Plan {
        Source parent;
        Index parent_entry = 0;  // if that is a coded picture
        Index key = 0;
        double forgone =
            0;  // the bytes that a parent would save if reading it were free, less what this does
    };

    Plan plan(const Signature& signature, const Lane& lane) const;
    Index add_picture(const Byte* picture, Lane& lane, Canvases& canvases, Parser& parser);

    std::vector<Lane> lanes_;
    RecentSources coded_;
    RecentSources raw_;
};

}  // namespace replaybank::matches
