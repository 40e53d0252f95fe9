#include "device/moves.h"

#include "codec/matches/format.h"
#include "codec/tiles/format.h"

namespace replaybank::device {
namespace {

// As the device's kernel has it. A source in the page is given as the complement of its offset.
struct StagedMove {
    Index from;
    Index to;
    Index size;
};

// List a move from the host, as part of the one before if it continues that.
void add(std::vector<Move>& moves, const void* source, Index target, Index size) {
    const Index from = address_of(source);
    if (!moves.empty()) {
        if (Move& last = moves.back(); last.from + last.size == from && last.to + last.size == target) {
            last.size += size;
            return;
        }
    }
    if (size > 0) {
        moves.push_back({from, target, size, 1});
    }
}

Index offset_of(const FrameLog& log, Index lane, Index frame) {
    const std::uint32_t entry = log.entries(lane)[frame];
    return log.codec == Codec::tiles ? tiles::offset_of(entry) : entry;
}

void add_lane(std::vector<Move>& moves, const FrameLog& log, Index lane, Index sent, Index count,
              Index target) {
    if (log.codec == Codec::tiles) {
        const Byte* changes = static_cast<const tiles::Log&>(log).changes(lane);
        const Index begin = offset_of(log, lane, sent);
        add(moves, changes + begin, target + begin, offset_of(log, lane, count) - begin);
        return;
    }
    for (Index frame = sent; frame < count; ++frame) {
        const auto record = static_cast<const RecordLog&>(log).record(lane, frame);
        add(moves, record.data(), target + offset_of(log, lane, frame), std::ssize(record));
    }
}

}  // namespace

std::vector<Index> record_bytes(const FrameLog& log, const Extent& extent) {
    if (log.codec == Codec::matches) {
        return {static_cast<const matches::Log&>(log).links[extent.pictures - 1].end};
    }
    std::vector<Index> sizes(log.lanes);
    for (Index lane = 0; lane < log.lanes; ++lane) {
        sizes[lane] = offset_of(log, lane, extent.counts[lane]);
    }
    return sizes;
}

std::vector<Move> new_records(const FrameLog& log, const Extent& sent, const Extent& now,
                              const Placement& place) {
    std::vector<Move> moves;
    for (Index lane = 0; lane < log.lanes; ++lane) {
        if (now.counts[lane] <= sent.counts[lane]) {
            continue;
        }
        const Index first = sent.counts[lane] > 0 ? sent.counts[lane] + 1 : 0;
        const Index target = place.index + 4 * (lane * place.index_width + first);
        add(moves, &log.entries(lane)[first], target, 4 * (now.counts[lane] + 1 - first));
        if (log.codec != Codec::matches) {
            add_lane(moves, log, lane, sent.counts[lane], now.counts[lane], place.lanes[lane]);
        }
    }
    for (Index picture = std::max<Index>(sent.pictures, 1); picture < now.pictures; ++picture) {
        const auto& pictures = static_cast<const matches::Log&>(log);
        const auto record = pictures.record(picture);
        add(moves, record.data(), place.lanes[0] + pictures.links[picture - 1].end, std::ssize(record));
    }
    return moves;
}

void add_pieces(std::vector<Move>& pieces, Move move) {
    constexpr Index MOST_BYTES = 32 << 10;
    const auto after = [](Index address, Index bytes) {
        return address < 0 ? address - bytes : address + bytes;
    };
    for (Index done = 0; done < move.size; done += MOST_BYTES) {
        pieces.push_back({after(move.from, done), after(move.to, done),
                          std::min(move.size - done, MOST_BYTES), move.is_from_host});
    }
}

Index staged_size(const Move& move) {
    return static_cast<Index>(sizeof(StagedMove)) + (move.is_from_host != 0 ? move.size + 8 : 0);
}

bool stage(std::span<const Move> moves, std::span<Byte> page, Index at) {
    Index free = at + static_cast<Index>(moves.size() * sizeof(StagedMove));
    for (const Move& move : moves) {
        StagedMove staged{move.from, move.to, move.size};
        const Index size = move.is_from_host != 0 ? move.size : 0;
        if (move.is_from_host != 0) {
            free += (move.to - free) & 7;  // so that the device can copy whole words
            staged.from = ~free;
        }
        if (free + size > std::ssize(page)) {
            return false;
        }
        std::copy_n(at_address(move.from), size, page.begin() + free);
        store(&page[at], staged);
        free += size;
        at += static_cast<Index>(sizeof(StagedMove));
    }
    return true;
}

}  // namespace replaybank::device
