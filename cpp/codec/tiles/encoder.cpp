#include "codec/tiles/encoder.h"

#include <algorithm>

#include "simd.h"

namespace replaybank::tiles {
namespace {

// Size against speed. A key frame costs extra changes once, and shortens the replay at every read. One is
// written when the replay is this many times the extra changes, plus this many.
constexpr Index REPLAY_PER_EXTRA = 12;
constexpr Index FREE_REPLAY = 64;
constexpr Index NO_KEY_YET = Index{1} << 40;  // a replay so long that the next frame must be a key frame
constexpr std::uint32_t NO_BLOCK = 0xFFFFFFFF;
constexpr Word LOW_HALF = 0xFFFFFFFF;
constexpr Index BLOCKS_AT_ONCE = 32;
constexpr Word TILES_AHEAD = 8;

// The bits that differ between two frames, over the rows of a block, in so many columns as a `Chunk` has.
template <class Chunk>
Chunk column_differences(const Byte* left, const Byte* right, Index width) {
    Chunk bits{};
    for (Index row = 0; row < SIDE; ++row) {
        bits |= load<Chunk>(left + row * width) ^ load<Chunk>(right + row * width);
    }
    return bits;
}

// List the places at which two frames differ, and give their number. It has no branch to mispredict.
Index changed_places(const Log& log, const Byte* left, const Byte* right, std::uint32_t* places) {
    const Index width = log.width;
    Index count = 0;
    std::uint32_t place = 0;
    const auto note = [&](Word bits) {
        places[count] = place++;
        count += static_cast<Index>(bits != 0);
    };
    for (Index top = 0; top < log.height; top += SIDE) {
        const Index row = std::min(top, log.height - SIDE) * width;
        Index column = 0;
        for (; column + simd::WIDTH <= width; column += simd::WIDTH) {
            const auto bits =
                column_differences<simd::Words>(left + row + column, right + row + column, width);
            for (Index block = 0; block < simd::WIDTH / SIDE; ++block) {
                note(bits[block]);
            }
        }
        for (; column < width; column += SIDE) {
            const Index origin = row + std::min(column, width - SIDE);
            note(column_differences<Word>(left + origin, right + origin, width));
        }
    }
    return count;
}

// The two tiles that lie side by side from `pixels` on.
std::array<Entry, 2> tiles_at(const Byte* pixels, Index width) {
    Word rows[4];
    for (Index row = 0; row < 4; ++row) {
        rows[row] = load<Word>(pixels + row * width);
    }
    return {{
        {(rows[0] & LOW_HALF) | rows[1] << 32, (rows[2] & LOW_HALF) | rows[3] << 32},
        {rows[0] >> 32 | (rows[1] & ~LOW_HALF), rows[2] >> 32 | (rows[3] & ~LOW_HALF)},
    }};
}

Entry tile_of(const Log& log, Word id) {
    const Byte* tile = &log.tiles[id * TILE_BYTES];
    return {load<Word>(tile), load<Word>(tile + 8)};
}

// Bring the grid `wanted` to the frame whose turn it is.
void replay(Merge& merge) {
    const Log& log = merge.source;
    const Index turn = merge.done;
    const Index lane = merge.lanes[turn];
    const Index frame = merge.frames[turn];
    const auto entries = log.entries(lane);
    const Index back = back_of(entries[frame + 1]);
    const bool goes_on =
        back > 0 && turn > 0 && merge.lanes[turn - 1] == lane && merge.frames[turn - 1] == frame - 1;
    if (!goes_on) {
        std::copy(log.base.begin(), log.base.end(), merge.wanted.begin());
    }
    const Index stop = offset_of(entries[frame + 1]);
    Index offset = offset_of(entries[goes_on ? frame : frame - back]);
    for (; offset < stop; offset += log.widths.change_size) {
        const Change change = read_change(log.changes(lane) + offset, log.widths);
        merge.wanted[change.place] = change.block;
    }
}

}  // namespace

Merge::Merge(const Log& source, std::span<const Index> lanes, std::span<const Index> frames)
    : source(source),
      lanes(lanes),
      frames(frames),
      tile_ids(source.tiles.size() / TILE_BYTES),
      block_ids(source.blocks.size() / source.widths.block_size()),
      wanted(round_up(source.places(), GRID_STEP)),
      shown(wanted.size()) {
    std::fill_n(shown.begin(), source.places(), NO_BLOCK);
}

void Encoder::attach(const Log& log, Usage& usage) {
    log_ = log;
    usage_ = &usage;
    tiles_.attach(log.tiles, TILE_BYTES, &usage.tiles);
    blocks_.attach(log.blocks, log.widths.block_size(), &usage.blocks);
    grids_.resize(log.lanes * log.places());
    replays_.resize(log.lanes, NO_KEY_YET);
    changed_.resize(log.places());
}

Index Encoder::nbytes() const {
    const Index tables = tiles_.nbytes() + blocks_.nbytes();
    return tables + held_bytes(last_frames_) + held_bytes(grids_) + held_bytes(replays_) +
           held_bytes(changed_);
}

std::span<std::uint32_t> Encoder::grid(Index lane) {
    return std::span(grids_).subspan(lane * log_.places(), log_.places());
}

// Whether the lane's next frame fits, even if all of it is new.
bool Encoder::has_room(Index lane) const {
    const Index end = offset_of(log_.entries(lane)[counts[lane]]) + log_.places() * log_.widths.change_size;
    return counts[lane] + 1 < log_.index_width && end <= OFFSET_MASK &&
           log_.starts[lane] + end < log_.starts[lane + 1] && tiles_.has_room(4 * log_.places()) &&
           blocks_.has_room(log_.places());
}

Encoder::Record Encoder::begin_record(Index lane) const {
    const std::uint32_t before = log_.entries(lane)[counts[lane]];
    return {lane, counts[lane] > 0 ? back_of(before) + 1 : 0, log_.changes(lane) + offset_of(before)};
}

void Encoder::add_change(Record& record, Index place, Index block) const {
    const auto change = static_cast<std::uint32_t>(block | place << log_.widths.block_bits);
    store(record.start + record.changes * log_.widths.change_size, change);
    ++record.changes;
}

void Encoder::end_blank(const Record& record) {
    const auto entry =
        static_cast<std::uint32_t>((record.start - log_.changes(record.lane)) | record.back << BACK_SHIFT);
    log_.entries(record.lane)[counts[record.lane] + 1] = entry | BLANK;
    ++counts[record.lane];
}

// Index a frame whose changes have been written, or write it again as a key frame.
void Encoder::end_record(Record& record) {
    const auto blocks = grid(record.lane);
    if (!usage_->has_base) {
        std::copy(blocks.begin(), blocks.end(), log_.base.begin());
        usage_->has_base = true;
    }
    int from_base = 0;
    for (Index place = 0; place < log_.places(); ++place) {
        from_base += static_cast<int>(blocks[place] != log_.base[place]);
    }
    const Index extra = from_base - record.changes;
    Index& replay = replays_[record.lane];
    if (extra < 0 || record.back > MAX_BACK || replay >= REPLAY_PER_EXTRA * extra + FREE_REPLAY) {
        record.back = 0;
        record.changes = 0;
        replay = 0;
        for (Index place = 0; place < log_.places(); ++place) {
            if (blocks[place] != log_.base[place]) {
                add_change(record, place, blocks[place]);
            }
        }
    } else {
        replay += record.changes;
    }
    const Index end = record.start - log_.changes(record.lane) + record.changes * log_.widths.change_size;
    log_.entries(record.lane)[counts[record.lane] + 1] =
        static_cast<std::uint32_t>(end | record.back << BACK_SHIFT);
    ++counts[record.lane];
}

Entry Encoder::block_of(const TileIds& ids) const {
    const Index bits = log_.widths.tile_bits;
    const Word top = ids[0] | ids[1] << bits;
    const Word bottom = ids[2] | ids[3] << bits;
    return {top | bottom << 2 * bits, top >> (4 * bits - 64) | bottom << (64 - 2 * bits)};
}

// Each stage is done for all the places before the next, so that their searches wait for memory together.
// Often a tile is the one in its place in the last frame, and needs no search.
void Encoder::encode_blocks(const NewFrame& frame, std::span<const std::uint32_t> places, Record& record) {
    struct NewTile {
        Entry entry;
        Word* id;
    };
    NewTile new_tiles[4 * BLOCKS_AT_ONCE];
    TileIds ids[BLOCKS_AT_ONCE];
    const Byte* last = &last_frames_[frame.lane * log_.frame_size()];
    const auto blocks = grid(frame.lane);
    const Index width = log_.width;
    std::size_t count = 0;
    for (std::size_t at = 0; at < places.size(); ++at) {
        ids[at] = read_block(log_.blocks.data(), log_.widths, blocks[places[at]]);
        for (Index half = 0; half < 2; ++half) {
            const Index origin = log_.origins[places[at]] + 4 * half * width;
            const auto now = tiles_at(frame.pixels + origin, width);
            const auto before = tiles_at(last + origin, width);
            for (Index column = 0; column < 2; ++column) {
                new_tiles[count] = {now[column], &ids[at][2 * half + column]};
                const Word bits =
                    (now[column].first ^ before[column].first) | (now[column].last ^ before[column].last);
                count += static_cast<std::size_t>(bits != 0);
            }
        }
    }
    for (const NewTile& tile : std::span(new_tiles, count)) {
        tiles_.expect(tile.entry);
    }
    for (const NewTile& tile : std::span(new_tiles, count)) {
        *tile.id = tiles_.id_of(tile.entry);
    }
    for (std::size_t at = 0; at < places.size(); ++at) {
        blocks_.expect(block_of(ids[at]));
    }
    for (std::size_t at = 0; at < places.size(); ++at) {
        blocks[places[at]] = static_cast<std::uint32_t>(blocks_.id_of(block_of(ids[at])));
        add_change(record, places[at], blocks[places[at]]);
    }
}

void Encoder::encode_frame(const NewFrame& frame) {
    const Index size = log_.frame_size();
    Record record = begin_record(frame.lane);
    if (record.back <= MAX_BACK && is_blank(frame.pixels, size)) {
        end_blank(record);
        return;
    }
    Byte* last = &last_frames_[frame.lane * size];
    const Index count = changed_places(log_, frame.pixels, last, changed_.data());
    for (Index done = 0; done < count; done += BLOCKS_AT_ONCE) {
        encode_blocks(frame, std::span(changed_).subspan(done, std::min(BLOCKS_AT_ONCE, count - done)),
                      record);
    }
    copy_bytes(last, frame.pixels, size);
    end_record(record);
}

Index Encoder::encode(std::span<const NewFrame> frames) {
    last_frames_.resize(log_.lanes * log_.frame_size());
    Index done = 0;
    for (; done < std::ssize(frames) && has_room(frames[done].lane); ++done) {
        encode_frame(frames[done]);
    }
    return done;
}

// This log's id for a block of the source.
Index Encoder::translated(Merge& merge, Index block) {
    if (merge.block_ids[block] == 0) {
        TileIds ids = read_block(merge.source.blocks.data(), merge.source.widths, block);
        for (Word& id : ids) {
            if (merge.tile_ids[id] == 0) {
                // The source numbered its tiles as they came, so those after this one are soon wanted too.
                tiles_.expect(
                    tile_of(merge.source, std::min(id + TILES_AHEAD, Word{merge.tile_ids.size() - 1})));
                const Index own = tiles_.id_of(tile_of(merge.source, id));
                merge.tile_ids[id] = static_cast<std::uint32_t>(own + 1);
            }
            id = merge.tile_ids[id] - 1;
        }
        merge.block_ids[block] = static_cast<std::uint32_t>(blocks_.id_of(block_of(ids)) + 1);
    }
    return merge.block_ids[block] - 1;
}

void Encoder::merge_frame(Merge& merge) {
    replay(merge);
    Record record = begin_record(0);
    const auto blocks = grid(0);
    if ((merge.source.entries(merge.lanes[merge.done])[merge.frames[merge.done] + 1] & BLANK) != 0) {
        if (record.back <= MAX_BACK) {
            end_blank(record);
            return;
        }
        std::fill(blocks.begin(), blocks.end(), 0);  // It has to be a key frame.
        std::fill_n(merge.shown.begin(), log_.places(), NO_BLOCK);
        end_record(record);
        return;
    }
    for (Index first = 0; first < log_.places(); first += GRID_STEP) {
        Word differing = simd::differences(&merge.wanted[first], &merge.shown[first]);
        for (; differing != 0; differing &= differing - 1) {
            const Index place = first + std::countr_zero(differing);
            const auto block = static_cast<std::uint32_t>(translated(merge, merge.wanted[place]));
            merge.shown[place] = merge.wanted[place];
            if (block != blocks[place]) {
                blocks[place] = block;
                add_change(record, place, block);
            }
        }
    }
    end_record(record);
}

bool Encoder::merge(Merge& merge) {
    for (; merge.done < std::ssize(merge.frames); ++merge.done) {
        if (!has_room(0)) {
            return false;
        }
        merge_frame(merge);
    }
    return true;
}

}  // namespace replaybank::tiles
