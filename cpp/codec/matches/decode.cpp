// Drawing pictures from their records.
#include "codec/colours.h"
#include "codec/matches/format.h"
#include "simd.h"

namespace replaybank::matches {
namespace {

constexpr Index CANVAS_BYTES = 256 << 10;  // for all together, so that they stay in the second-level cache
constexpr Index FEWEST_CANVASES = 4;
constexpr Index FETCHED =
    2048;  // bytes of a record to prefetch; the processor follows a longer one by itself
constexpr Index FETCH_STAGES = 3;

[[gnu::always_inline]] inline void copy_wide(Index target, Index gap) {
    simd::move<WIDE>(at_address(target), at_address(target + gap));
}

// Copy `size` bytes from `gap` bytes away, where one wide copy is too short or would overlap.
[[gnu::always_inline]] inline void repeat(Index target, Index gap, Index size) {
    const Index end = target + size;
    while (gap > -WIDE && gap < 0 && target < end) {  // Each copy doubles the pattern.
        copy_wide(target, gap);
        target -= gap;
        gap *= 2;
    }
    if (target < end) {  // The later stores are aligned, which is quicker.
        copy_wide(target, gap);
        target = (target + WIDE) & -(WIDE / 2);
    }
    for (; target < end; target += WIDE) {
        copy_wide(target, gap);
    }
}

template <Index PIXEL>
void draw_as(std::span<const Byte> record, Byte* canvas, Index size, Index row, const Byte* parent,
             const Byte* key) {
    // For each kind, how far its source lies from its target. Then a place for writes that do not count.
    Index gaps[KINDS + FIXED];
    Index target = address_of(canvas);
    const Index sources[4] = {address_of(parent) - target, address_of(key) - target, 0, 0};
    for (Index kind = 0; kind < KINDS; ++kind) {
        gaps[kind] = base(kind, row) * PIXEL + sources[source_of(kind)];
    }
    const Byte* operands = record.data();
    const Byte* tokens = operands + record.size();
    const Index end = target + size;
    Index slot = 0;
    while (target < end) {
        tokens -= 2;
        const Index token = load<std::uint16_t>(tokens);
        const Index kind = (token >> 4) & 15;
        const Index literals = (token & 15) * PIXEL;
        simd::move<WIDE / 2>(at_address(target), operands);
        if (MAX_LITERALS * PIXEL > WIDE / 2 && literals > WIDE / 2) {
            simd::move<WIDE>(at_address(target), operands);
        }
        target += literals;
        operands += literals;

        // Arithmetic in place of choices, which the compiler would turn into branches that cannot be
        // predicted.
        const Index has_operand = kind >> 3;
        const Index extra = has_operand + (has_operand & (kind >> 2));
        const Index operand = load<std::uint16_t>(operands) & ((1 << 8 * extra) - 1);
        const Index gap = gaps[kind] + operand * PIXEL;
        gaps[slot + KINDS * (1 - has_operand)] = gap;
        slot = (slot + has_operand) & 3;
        operands += extra;

        Index length = (token >> 8) * PIXEL;
        if (static_cast<Word>(length) <= std::min<Word>(-gap, WIDE)) [[likely]] {
            copy_wide(target, gap);
        } else {
            length = length_of(token >> 8) * PIXEL;
            repeat(target, gap, length);
        }
        target += length;
    }
}

void draw(const Log& log, Index number, const Byte* parent, Byte* canvas) {
    constexpr decltype(&draw_as<1>) BY_PIXEL[MAX_PIXEL] = {draw_as<1>, draw_as<2>, draw_as<3>, draw_as<4>};
    const Index key = log.links[number].key;
    const Byte* key_pixels = key > 0 ? log.record(key).data() : nullptr;
    BY_PIXEL[log.form.pixel - 1](log.record(number), canvas, log.frame_size(), log.form.row, parent,
                                 key_pixels);
}

// One link in a run's chain of cache misses: its index entry, its links, the records of its chain.
void fetch_ahead(const Log& log, const Run& run, Index stage) {
    const std::uint32_t& entry = log.entries(run.lane)[run.end];
    if (stage == 0) {
        prefetch(address_of(&entry));
        return;
    }
    Index number = entry;
    if (stage == 1) {
        for (Index back = 0; back < 4 * CACHE_LINE; back += CACHE_LINE) {
            prefetch(address_of(&log.links[number]) - back);
        }
        return;
    }
    for (Index step = 0; step < 4 && number > 0; ++step) {
        const auto record = log.record(number);
        for (Index offset = 0; offset < std::min<Index>(std::ssize(record), FETCHED); offset += CACHE_LINE) {
            prefetch(address_of(record.data()) + offset);
        }
        number = log.links[number].parent;
    }
}

}  // namespace

Canvases::Canvases(Index largest_frame)
    : count_(std::clamp(CANVAS_BYTES / largest_frame, FEWEST_CANVASES, MOST)),
      stride_(largest_frame + 3 * WIDE),
      memory_(count_ * stride_) {}

const Byte* Canvases::find(std::span<const Byte> record) {
    for (Index canvas = 0; canvas < count_; ++canvas) {
        if (records_[canvas] == record.data()) {
            last_used_[canvas] = ++clock_;
            return pixels(canvas);
        }
    }
    return nullptr;
}

const Byte* Canvases::picture(const Log& log, Index number) {
    Index chain[MAX_CHAIN];
    Index depth = 0;
    const Byte* found = nullptr;
    for (; number > 0; number = log.links[number].parent) {
        const auto record = log.record(number);
        found = std::ssize(record) == log.frame_size() ? record.data() : find(record);
        if (found != nullptr) {
            break;
        }
        chain[depth++] = number;
    }
    while (depth > 0) {
        number = chain[--depth];
        const Index oldest = std::min_element(last_used_, last_used_ + count_) - last_used_;
        draw(log, number, found, pixels(oldest));
        records_[oldest] = log.record(number).data();
        last_used_[oldest] = ++clock_;
        found = pixels(oldest);
    }
    return found;
}

void decode(const Request& request) {
    Canvases canvases(request.largest_frame);
    const auto serve = [&](const Log& log, WantedFrame wanted) {
        const Index size = log.frame_size();
        const Index number = log.entries(wanted.lane)[wanted.frame + 1];
        if (wanted.twin != nullptr) {
            copy_bytes(wanted.target, wanted.twin, size);
        } else if (number == 0) {
            clear_bytes(wanted.target, size);
        } else if (log.form.is_planar) {
            colours::to_planes(canvases.picture(log, number), size, wanted.target);
        } else {
            copy_bytes(wanted.target, canvases.picture(log, number), size);
        }
    };
    const Index items = std::ssize(request.order);
    for (Index turn = 0; turn < items; ++turn) {
        for (Index stage = 0; stage < FETCH_STAGES; ++stage) {
            if (const Index coming = turn + FETCH_STAGES - stage; coming < items) {
                const Run& run = request.run(request.order[coming], request.sides - 1);
                if (const Log* log = request.log_of<Log>(run, Codec::matches)) {
                    fetch_ahead(*log, run, stage);
                }
            }
        }
        for_each_frame<Log>(request, Codec::matches, turn, serve);
    }
}

}  // namespace replaybank::matches
