// Drawing runs of tiled frames.
//
// Frames are drawn on one canvas, which stays in the first-level cache, and copied from it to the output.
// Only the blocks that differ from what it shows are drawn: a frame's own changes within a run, and between
// two runs from one log everything but their common background.
//
// Writing the output waits on memory, and drawing does not. So that the two overlap, every loop over blocks
// also fetches a line of the output to come. Fetching them all in one loop would only move the wait.
#include <algorithm>

#include "codec/tiles/format.h"
#include "simd.h"

namespace replaybank::tiles {
namespace {

constexpr Index LEAD = 4096;      // how far ahead of a copy its target is fetched
constexpr Index USUAL_DEPTH = 4;  // only a guess at what to prefetch
constexpr Index FETCH_STAGES = 3;

// Fetches the output of one run, and of a second that lies `apart` from it.
struct OutputFetcher {
    Index next;
    Index last;
    Index apart;

    void step() {
        prefetch(next);
        prefetch(next + apart);
        next = std::min(next + CACHE_LINE, last);
    }
};

// Copy a frame to one place or two, in whole cache lines. For a few kB this beats memcpy.
template <std::size_t COUNT>
void put(const std::array<Byte*, COUNT> targets, const Byte* frame, Index size) {
    for (Byte* target : targets) {
        simd::move<CACHE_LINE>(target, frame);
    }
    for (Index line = 0; line <= size - 2 * CACHE_LINE; line += CACHE_LINE) {
        for (Byte* target : targets) {
            const Index offset = line + (-address_of(target) & (CACHE_LINE - 1));
            prefetch(address_of(target) + offset + LEAD);
            simd::move<CACHE_LINE>(target + offset, frame + offset);
        }
    }
    for (Byte* target : targets) {
        for (const Index offset : {std::max<Index>(size - 2 * CACHE_LINE, 0), size - CACHE_LINE}) {
            simd::move<CACHE_LINE>(target + offset, frame + offset);
        }
    }
}

// One link in a run's chain of cache misses: its index entries, its key frame's entry, its changes.
void fetch_ahead(const Log& log, const Run& run, Index stage) {
    const auto entries = log.entries(run.lane);
    const Index first = std::max<Index>(run.end - USUAL_DEPTH, 0);
    if (stage == 0) {
        prefetch(address_of(&entries[first]));
        prefetch(address_of(&entries[run.end]));
        prefetch(address_of(&log.starts[run.lane]));
        return;
    }
    const Index key = first - back_of(entries[first + 1]);
    if (stage == 1) {
        prefetch(address_of(&entries[key]));
        for (Index offset = 0; offset < 4 * log.places(); offset += CACHE_LINE) {
            prefetch(address_of(log.base.data()) + offset);
        }
        return;
    }
    const Index stop = offset_of(entries[run.end]) + CACHE_LINE;
    for (Index offset = offset_of(entries[key]); offset < stop; offset += CACHE_LINE) {
        prefetch(address_of(log.changes(run.lane)) + offset);
    }
}

// Apply changes to a grid. This is a read's longest loop, so each is stored whole, and masked afterwards.
template <Index CHANGE_SIZE>
void apply_changes(const Byte* at, const Byte* stop, Index block_bits, std::span<std::uint32_t> grid) {
    constexpr Index UNUSED_BITS = 32 - 8 * CHANGE_SIZE;
#pragma GCC unroll 8
    for (Index left = (stop - at) / CHANGE_SIZE; left > 0; --left) {
        const auto change = load<std::uint32_t>(at);
        grid[change << UNUSED_BITS >> (UNUSED_BITS + block_bits)] = change;
        at += CHANGE_SIZE;
    }
    for (std::uint32_t& block : grid) {
        block &= (1U << block_bits) - 1;
    }
}

// What draws blocks. It is passed by value, so that a write to the canvas cannot seem to change it.
struct Brush {
    Byte* canvas;
    Index width;
    const Byte* tiles;
    const Byte* blocks;
    const std::uint32_t* origins;
    Widths widths;

    [[gnu::always_inline]] void draw(Index place, Index block) const {
        const TileIds ids = read_block(blocks, widths, block);
        Byte* upper = canvas + origins[place];
        Byte* lower = upper + 4 * width;
        simd::store_side_by_side(upper, width, tiles + TILE_BYTES * ids[0], tiles + TILE_BYTES * ids[1]);
        simd::store_side_by_side(lower, width, tiles + TILE_BYTES * ids[2], tiles + TILE_BYTES * ids[3]);
    }

    [[gnu::always_inline]] void fetch_tiles(Index block) const {
        for (const Word id : read_block(blocks, widths, block)) {
            prefetch(address_of(tiles + TILE_BYTES * id));
        }
    }
};

class Canvas {
public:
    explicit Canvas(Index largest_frame)
        : most_places_(
              round_up(largest_frame / TILE_BYTES + 1, GRID_STEP)),  // No shape of this size has more.
          grids_(3 * most_places_),
          pixels_(largest_frame + CACHE_LINE) {}

    Byte* pixels() const { return pixels_.data() + (-address_of(pixels_.data()) & (CACHE_LINE - 1)); }

    // The next frame to show does not follow the last one in its lane.
    void begin_run() { follows_ = false; }

    // Show a frame that is not blank, of a run that goes on until `end`.
    void show(const Log& log, Index lane, Index frame, Index end, OutputFetcher& fetcher) {
        const bool is_narrow = log.widths.tile_bits == NARROW_BITS;
        if (log.widths.change_size == 3 && is_narrow) {
            show_as<3, NARROW_BITS>(log, lane, frame, end, fetcher);
        } else if (log.widths.change_size == 3) {
            show_as<3, WIDE_BITS>(log, lane, frame, end, fetcher);
        } else if (is_narrow) {
            show_as<4, NARROW_BITS>(log, lane, frame, end, fetcher);
        } else {
            show_as<4, WIDE_BITS>(log, lane, frame, end, fetcher);
        }
        log_ = &log;
        follows_ = true;
    }

private:
    // The widths are faster as constants.
    template <Index CHANGE_SIZE, Index TILE_BITS>
    void show_as(const Log& log, Index lane, Index frame, Index end, OutputFetcher& outer_fetcher) {
        const Widths widths{CHANGE_SIZE, log.widths.block_bits, TILE_BITS};
        const Brush brush{pixels(),          log.width,          log.tiles.data(),
                          log.blocks.data(), log.origins.data(), widths};
        const auto entries = log.entries(lane);
        const Byte* changes = log.changes(lane);
        const Byte* stop = changes + offset_of(entries[frame + 1]);
        const Index back = back_of(entries[frame + 1]);
        std::uint32_t* shown = grids_.data();
        OutputFetcher fetcher = outer_fetcher;

        if (follows_ && back > 0) {
            for (const Byte* at = changes + offset_of(entries[frame]); at < stop; at += widths.change_size) {
                const Change change = read_change(at, widths);
                shown[change.place] = change.block;
                brush.draw(change.place, change.block);
                fetcher.step();
            }
            outer_fetcher = fetcher;
            return;
        }

        std::uint32_t* wanted = shown + most_places_;
        std::copy(log.base.begin(), log.base.end(), wanted);
        apply_changes<CHANGE_SIZE>(changes + offset_of(entries[frame - back]), stop, widths.block_bits,
                                   {wanted, log.origins.size()});
        const auto stale = stale_places(log, wanted, shown);
        std::copy_n(wanted, log.places(), shown);
        if (!follows_) {  // Once for the run: tight loops keep more misses in flight than drawing would.
            const Byte* run_stop = changes + offset_of(entries[end]);
            for (const std::uint32_t place : stale) {
                prefetch(address_of(brush.blocks + widths.block_size() * wanted[place]));
            }
            for (const Byte* at = stop; at < run_stop; at += widths.change_size) {
                prefetch(address_of(brush.blocks + widths.block_size() * read_change(at, widths).block));
            }
            for (const std::uint32_t place : stale) {
                brush.fetch_tiles(wanted[place]);
                fetcher.step();
            }
            for (const Byte* at = stop; at < run_stop; at += widths.change_size) {
                brush.fetch_tiles(read_change(at, widths).block);
                fetcher.step();
            }
        }
        for (const std::uint32_t place : stale) {
            brush.draw(place, wanted[place]);
            fetcher.step();
        }
        outer_fetcher = fetcher;
    }

    std::span<const std::uint32_t> stale_places(const Log& log, const std::uint32_t* wanted,
                                                const std::uint32_t* shown) {
        std::uint32_t* stale = &grids_[2 * most_places_];
        std::size_t count = 0;
        const Index places = log.places();
        for (Index first = 0; first < places; first += GRID_STEP) {
            Word differing = log_ == &log ? simd::differences(wanted + first, shown + first) : ~Word{0};
            if (places - first < GRID_STEP) {
                differing &= (Word{1} << (places - first)) - 1;
            }
            for (; differing != 0; differing &= differing - 1) {
                stale[count++] = static_cast<std::uint32_t>(first + std::countr_zero(differing));
            }
        }
        return {stale, count};
    }

    Index most_places_;
    std::vector<std::uint32_t>
        grids_;  // the blocks that are shown, those that are wanted, and a list of places
    Scratch<Byte> pixels_;
    const Log* log_ = nullptr;  // of the frame that is shown
    bool follows_ = false;
};

// A run and its place in the output.
struct Target {
    Run run{NONE, 0, 0};
    Byte* out = nullptr;

    // How many frames after this one another run ends, or NONE unless the two overlap or touch.
    Index lag_of(const Run& other, Index depth) const {
        const Index lag = other.end - run.end;
        return other.log == run.log && other.lane == run.lane && lag >= 0 && lag <= depth ? lag : NONE;
    }
};

class Decoder {
public:
    explicit Decoder(const Request& request) : request_(request), canvas_(request.largest_frame) {}

    // Serve the item whose turn it is, and perhaps the next. Gives the number served.
    Index serve(Index turn) {
        const Index item = request_.order[turn];
        Index served = 1;
        for (Index side = 0; side < request_.sides; ++side) {
            const Target first = target(item, side);
            const Log* log = request_.log_of<Log>(first.run, Codec::tiles);
            if (log == nullptr) {
                continue;
            }
            const Index depth = request_.size / log->frame_size();
            const Index since = last_.lag_of(first.run, depth);
            // Two runs that overlap are made in one pass: an item's sides, or the first two of a window.
            Target second;
            if (side + 1 < request_.sides) {
                second = target(item, side + 1);
            } else if (request_.sides == 1 && since == NONE && turn + 1 < std::ssize(request_.order)) {
                second = target(request_.order[turn + 1], 0);
            }
            if (first.lag_of(second.run, depth) != NONE) {
                canvas_.begin_run();
                draw(*log, first, second, 0);
                served += static_cast<Index>(request_.sides == 1);
                ++side;
            } else if (since != NONE) {  // A sequence goes on from the frame on the canvas.
                const Index known = depth - since;
                copy_bytes(first.out, last_.out + since * log->frame_size(), known * log->frame_size());
                draw(*log, first, first, known);
            } else {
                canvas_.begin_run();
                draw(*log, first, first, 0);
            }
        }
        return served;
    }

private:
    Target target(Index item, Index side) const {
        return {request_.run(item, side), request_.target(item, side)};
    }

    // Write the frames of `first` from `position` on, and those of `second` if that is another.
    void draw(const Log& log, const Target& first, const Target& second, Index position) {
        const Index size = log.frame_size();
        const Index depth = request_.size / size;
        const Index lag = second.run.end - first.run.end;
        const auto entries = log.entries(first.run.lane);
        const Index start = address_of(first.out);
        OutputFetcher fetcher{start, start + request_.size, second.out - first.out};
        for (; position < depth + lag; ++position) {
            const Index frame = first.run.end - depth + position;
            const bool in_first = position < depth;
            const bool in_second = second.out != first.out && position >= lag;
            Byte* here = in_first ? first.out + position * size : second.out + (position - lag) * size;
            Byte* there = in_second ? second.out + (position - lag) * size : here;
            if ((entries[frame + 1] & BLANK) != 0) {
                clear_bytes(here, size);
                clear_bytes(there, size);
                continue;
            }
            fetcher.next = std::max(fetcher.next, start + position * size);
            canvas_.show(log, first.run.lane, frame, second.run.end, fetcher);
            if (here == there) {
                put<1>({here}, canvas_.pixels(), size);
            } else {
                put<2>({here, there}, canvas_.pixels(), size);
            }
        }
        last_ = second;
    }

    const Request& request_;
    Canvas canvas_;
    Target last_;
};

}  // namespace

void decode(const Request& request) {
    Decoder decoder(request);
    const Index items = std::ssize(request.order);
    Index served = 0;
    for (Index turn = -FETCH_STAGES; turn < items; ++turn) {
        for (Index stage = 0; stage < FETCH_STAGES; ++stage) {
            if (const Index coming = turn + FETCH_STAGES - stage; coming >= 0 && coming < items) {
                const Run& run = request.run(request.order[coming], 0);
                if (const Log* log = request.log_of<Log>(run, Codec::tiles); log != nullptr && run.end > 0) {
                    fetch_ahead(*log, run, stage);
                }
            }
        }
        if (turn == served) {
            served += decoder.serve(turn);
        }
    }
}

}  // namespace replaybank::tiles
