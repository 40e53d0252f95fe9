// Listing and staging the copies that bring a log's copy on a device up to date.
#pragma once

#include "codec/log.h"

namespace replaybank::device {

struct Move {
    Index from;
    Index to;
    Index size;
    Index is_from_host;
};

// How much of a log there is.
struct Extent {
    std::span<const Index> counts;  // of each lane's frames
    Index pictures;                 // of a match log, which has all its records in one place; otherwise 0
};

// Where a log's copy lies.
struct Placement {
    Index index;
    Index index_width;
    std::span<const Index> lanes;  // the address of each one's records
};

// The bytes of each lane's records.
std::vector<Index> record_bytes(const FrameLog& log, const Extent& extent);

// The moves for the index entries and records from `sent` up to `now`.
std::vector<Move> new_records(const FrameLog& log, const Extent& sent, const Extent& now,
                              const Placement& place);

// Add a move to a list, in pieces that each give one block of the device's threads enough to do.
// An address below zero is the complement of an offset.
void add_pieces(std::vector<Move>& pieces, Move move);

// The room that `stage` needs for a move.
Index staged_size(const Move& move);

// Write the moves as the device reads them, from `at` in the page on, and the host's bytes after them.
// Gives false if they do not fit.
bool stage(std::span<const Move> moves, std::span<Byte> page, Index at);

}  // namespace replaybank::device
