#include "storage/reader.h"

#include <algorithm>

#include "codec/matches/format.h"
#include "codec/raw.h"
#include "codec/rice/frames.h"
#include "codec/tiles/format.h"
#include "pool.h"

namespace replaybank {
namespace {

// The caller starts before the others wake, and items differ in cost. Smaller parts even both out.
constexpr Index PARTS_PER_THREAD = 8;
constexpr FrameLog NO_LOG{Codec::none, 1, 1, 0, 0, {}, {}};

// About how long a byte takes to decode, beside the time of copying it.
Index slowness(Codec codec) {
    return codec == Codec::tiles || codec == Codec::raw ? 1 : 8;
}

void serve(Codec codec, const Request& request) {
    switch (codec) {
        case Codec::tiles:
            return tiles::decode(request);
        case Codec::matches:
            return matches::decode(request);
        case Codec::rice:
            return rice::decode(request);
        case Codec::raw:
            return raw::decode(request);
        default:
            return;
    }
}

}  // namespace

void Reader::add_log(const FrameLog& log, const Layout* layout) {
    const bool is_scaled = layout != nullptr && layout->scale;
    unscaled_logs_.push_back(is_scaled ? &NO_LOG : &log);
    scaled_logs_.push_back(is_scaled ? &log : &NO_LOG);
    layouts_.emplace_back();
    if (layout != nullptr && !layout->is_verbatim()) {
        layouts_.back() = *layout;
        has_layouts_ = true;
    }
    if (is_scaled) {
        scaled_size_ = layout->stack_size();
    }
    if (std::find(codecs_.begin(), codecs_.end(), log.codec) == codecs_.end()) {
        codecs_.push_back(log.codec);
    }
    largest_frame_ = std::max(largest_frame_, log.frame_size());
    slowness_ = std::max(slowness_, slowness(log.codec));
}

bool Reader::holds(std::span<const Run> runs, Index size) const {
    return std::all_of(runs.begin(), runs.end(), [&](const Run& run) {
        if (run.log < 0 || run.log >= std::ssize(layouts_)) {
            return run.log == NONE;
        }
        const bool is_scaled = scaled_logs_[run.log] != &NO_LOG;
        const FrameLog& log = *(is_scaled ? scaled_logs_ : unscaled_logs_)[run.log];
        const auto& layout = layouts_[run.log];
        return run.lane >= 0 && run.lane < log.lanes && run.end < log.index_width &&
               run.end * log.frame_size() >= (is_scaled ? scaled_size_ : size) &&
               (!layout || layout->observation_size() == size);
    });
}

Decoding::Decoding(const Reader& reader, const Request& request, Index threads)
    : reader_(reader), unscaled_(request), scaled_(request) {
    const Index items = std::ssize(request.order);
    const Index worth_it = items * request.sides * request.size * reader.slowness_ / reader.bytes_per_thread_;
    threads_ = std::max<Index>(std::min({threads, items, worth_it}), 1);
    parts_ = threads_ > 1 ? std::min(threads_ * PARTS_PER_THREAD, items) : 1;
    unscaled_.logs = reader.unscaled_logs_;
    unscaled_.largest_frame = reader.largest_frame_;
    if (reader.scaled_size_ > 0) {
        scaled_stacks_ = Scratch<Byte>(std::ssize(request.runs) * reader.scaled_size_);
        scaled_.logs = reader.scaled_logs_;
        scaled_.largest_frame = reader.largest_frame_;
        scaled_.out = scaled_stacks_.data();
        scaled_.size = reader.scaled_size_;
        scaled_.stride = std::ssize(request.runs) / request.sides * reader.scaled_size_;
    }
}

std::span<const Index> Decoding::part(Index number) const {
    const Index items = std::ssize(unscaled_.order);
    const Index start = items * number / parts_;
    return unscaled_.order.subspan(start, items * (number + 1) / parts_ - start);
}

void Decoding::decode_part(std::span<const Index> items) const {
    for (Request request : {unscaled_, scaled_}) {
        request.order = items;
        for (const Codec codec : request.logs.empty() ? std::span<const Codec>() : reader_.codecs_) {
            serve(codec, request);
        }
    }
    for (const Index item : items) {
        for (Index side = 0; side < unscaled_.sides; ++side) {
            if (unscaled_.run(item, side).log == NONE) {
                clear_bytes(unscaled_.target(item, side), unscaled_.size);
            }
        }
    }
}

void Decoding::decode() {
    share(parts_, threads_, [this](Index number) { decode_part(part(number)); });
    if (std::find(reader_.codecs_.begin(), reader_.codecs_.end(), Codec::zstd) != reader_.codecs_.end()) {
        packed.add(unscaled_);
        if (!scaled_.logs.empty()) {
            packed.add(scaled_);
        }
    }
}

void Decoding::join_part(std::span<const Index> items) const {
    const Scratch<Byte> spare(unscaled_.size);
    for (const Index item : items) {
        for (Index side = 0; side < unscaled_.sides; ++side) {
            const Index log = unscaled_.run(item, side).log;
            if (log == NONE) {
                continue;
            }
            if (const auto& layout = reader_.layouts_[log]) {
                const Byte* stack = (layout->scale ? scaled_ : unscaled_).target(item, side);
                layout->join(stack, unscaled_.target(item, side), spare.data());
            }
        }
    }
}

void Decoding::finish() {
    packed.copy_twins();
    if (reader_.has_layouts_) {
        share(parts_, threads_, [this](Index number) { join_part(part(number)); });
    }
}

}  // namespace replaybank
