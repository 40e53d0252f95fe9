// Checking a log that comes from a file or a chunk, since the decoder checks no bounds.
#include <algorithm>

#include "codec/tiles/format.h"

namespace replaybank::tiles {
namespace {

const char* fault_of_entries(std::span<const std::uint32_t> entries, Index change_size) {
    Index back = NONE;
    for (std::size_t frame = 1; frame < entries.size(); ++frame) {
        const Index size = offset_of(entries[frame]) - offset_of(entries[frame - 1]);
        if (size % change_size != 0) {
            return "a frame ends inside a change";
        }
        if (size != 0 && (entries[frame] & BLANK) != 0) {
            return "a blank frame has changes";
        }
        back = back_of(entries[frame]) == 0 ? 0 : back + 1;
        if (back_of(entries[frame]) != back) {
            return "a frame does not lead back to its key frame";
        }
    }
    return nullptr;
}

}  // namespace

const char* fault_of(const Log& log, std::span<const Index> counts) {
    const Widths widths = log.widths;
    for (Index lane = 0; lane < log.lanes; ++lane) {
        if (const char* fault =
                fault_of_entries(log.entries(lane).first(counts[lane] + 1), widths.change_size)) {
            return fault;
        }
    }
    Change highest{std::ranges::max(log.base), 0};
    for (Index at = 0; at < log.starts.back(); at += widths.change_size) {
        const Change change = read_change(&log.data[at], widths);
        highest = {std::max(highest.block, change.block), std::max(highest.place, change.place)};
    }
    if (highest.place >= log.places()) {
        return "a change lies outside its frame";
    }
    const Index blocks = std::ssize(log.blocks) / widths.block_size();
    if (highest.block >= blocks) {
        return "a frame refers to a block that does not exist";
    }
    Word tile = 0;
    for (Index block = 0; block < blocks; ++block) {
        const TileIds ids = read_block(log.blocks.data(), widths, block);
        tile = std::max({tile, ids[0], ids[1], ids[2], ids[3]});
    }
    return tile < log.tiles.size() / TILE_BYTES ? nullptr : "a block refers to a tile that does not exist";
}

}  // namespace replaybank::tiles
