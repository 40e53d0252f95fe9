// The tile codec, for frames that are built from recurring parts, as 2D games draw them.
//
// A tile is 4 by 4 bytes, one vector register. A block is 2 by 2 tile ids. Each distinct tile and block is
// kept once, and id 0 is all zeros. A frame is a grid of block ids, and its record is a list of changes: a
// block id in the low bits, and its place in the grid above them. A key frame's changes apply to the log's
// base grid, and any other frame's to the frame before. The changes from a key frame to any frame after it
// thus form one flat list, which is replayed with no branch for each frame.
//
// An index entry holds the record's end, the distance back to the key frame, and a flag for a frame of zeros.
// Such a blank frame, the padding of a new stack, has no changes and leaves the grid as it was.
//
// Saved buffers depend on these numbers: they never change.
#pragma once

#include <array>

#include "codec/request.h"

namespace replaybank::tiles {

constexpr Index SIDE = 8;  // of a block, in bytes
constexpr Index TILE_BYTES = 16;
constexpr Index NARROW_BITS = 16;  // of a tile id
constexpr Index WIDE_BITS = 20;
constexpr std::uint32_t OFFSET_MASK = (1 << 23) - 1;
constexpr Index BACK_SHIFT = 23;
constexpr Index MAX_BACK = 255;
constexpr std::uint32_t BLANK = 1U << 31;
constexpr Index GRID_STEP = 64;  // places that are compared at once

constexpr Index offset_of(std::uint32_t entry) {
    return entry & OFFSET_MASK;
}

constexpr Index back_of(std::uint32_t entry) {
    return (entry >> BACK_SHIFT) & MAX_BACK;
}

// A log starts with the narrowest ids, and widens them if its dictionaries outgrow them.
struct Widths {
    Index change_size;  // in bytes: 3 or 4
    Index block_bits;
    Index tile_bits;

    Index block_size() const { return tile_bits / 2; }
};

struct Change {
    std::uint32_t block;
    std::uint32_t place;
};

inline Change read_change(const Byte* at, const Widths& widths) {
    const auto bits = load<std::uint32_t>(at);
    const std::uint32_t place_mask = (1U << (8 * widths.change_size - widths.block_bits)) - 1;
    return {bits & ((1U << widths.block_bits) - 1), (bits >> widths.block_bits) & place_mask};
}

// Upper left, upper right, lower left and lower right.
using TileIds = std::array<Word, 4>;

// A block's first eight bytes hold its upper tiles, and its last eight the lower ones.
inline TileIds read_block(const Byte* blocks, const Widths& widths, Index block) {
    const Index bits = widths.tile_bits;
    const Word mask = (Word{1} << bits) - 1;
    const auto upper = load<Word>(blocks + block * widths.block_size());
    const auto lower = load<Word>(blocks + (block + 1) * widths.block_size() - 8);
    return {upper & mask, (upper >> bits) & mask, (lower >> (64 - 2 * bits)) & mask, lower >> (64 - bits)};
}

struct Log : LaneLog {
    std::span<Byte> tiles;
    std::span<Byte> blocks;
    std::span<std::uint32_t> base;
    std::span<const std::uint32_t> origins;  // each place's offset in a frame
    Widths widths;

    Index places() const { return std::ssize(origins); }
    Byte* changes(Index lane) const { return &data[starts[lane]]; }
};

void decode(const Request& request);

// What is wrong with a closed log, in words, or null. Its lanes' offsets must have been checked.
const char* fault_of(const Log& log, std::span<const Index> counts);

}  // namespace replaybank::tiles
