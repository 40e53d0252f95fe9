#include "sampling/walks.h"

#include <algorithm>

namespace replaybank::walks {
namespace {

// A place in an episode, which moves towards given offsets from where it began.
struct Cursor {
    Index number;
    Index offset = 0;

    void move_towards(const Chain& chain, Index wanted) {
        while (offset != wanted) {
            const Index moved = wanted < 0 ? chain.preceding(number) : chain.following(number);
            if (moved == NONE) {
                return;
            }
            number = moved;
            offset += wanted < 0 ? -1 : 1;
        }
    }
};

bool has_closing_step(Byte mark) {
    return (mark & ENDS) != 0 && (mark & NO_FINAL) == 0;
}

Index next_step(const Chain& chain, const SequenceRule& rule, Index place) {
    const Index number = place >> 1;
    const bool is_closing = (place & 1) != 0;
    const Index slot = chain.slot(number);
    if (!is_closing && has_closing_step(chain.marks[slot])) {
        return place + 1;
    }
    const Index next = chain.successor(number, slot);
    if (next == NONE || (chain.marks[slot] & ENDS) == 0) {
        return std::max(2 * next, NONE);
    }
    const bool may_cross =
        rule.crosses_episodes && (chain.mark(next) & FIRST) != 0 &&
        (rule.members.empty() || std::binary_search(rule.members.begin(), rule.members.end(), next));
    return may_cross ? 2 * next : NONE;
}

bool is_step(const Chain& chain, Index place) {
    return (place & 1) == 0 || has_closing_step(chain.mark(place >> 1));
}

}  // namespace

void spread(const Chain& chain, std::span<const Index> numbers, std::span<const Offset> offsets,
            bool pads_with_zeros, const Spread& out) {
    const Index items = std::ssize(numbers);
    const Index negative =
        std::count_if(offsets.begin(), offsets.end(), [](const Offset& x) { return x.steps < 0; });
    for (Index item = 0; item < items; ++item) {
        Cursor cursor{numbers[item]};
        for (Index turn = 0; turn < std::ssize(offsets); ++turn) {
            const Offset& offset = offsets[turn < negative ? negative - 1 - turn : turn];
            if (turn == negative) {
                cursor = {numbers[item]};
            }
            cursor.move_towards(chain, offset.steps);
            const Index at = offset.before * items + item * offset.width + offset.column;
            const Index beyond = offset.steps - cursor.offset;
            out.slots[at] = chain.slot(cursor.number);
            if (at >= std::ssize(out.is_terminal)) {
                out.numbers[at] = cursor.number;
                out.masks[at] = beyond == 0;
                continue;
            }
            const Byte mark = chain.marks[out.slots[at]];
            const bool is_final = beyond > 0 && (mark & NO_FINAL) == 0;
            out.masks[at] = beyond == 0 || (beyond == 1 && is_final);
            const bool is_shown = out.masks[at] || !pads_with_zeros;
            out.numbers[at] = is_shown ? 2 * cursor.number + static_cast<Index>(is_final) : NONE;
            out.is_terminal[at] = is_shown && is_final && (mark & TERMINATED) != 0;
        }
    }
}

// A walk that meets an earlier one of `numbers` takes over its answer.
void locate(const Chain& chain, std::span<const Index> numbers, std::span<Index> firsts,
            std::span<Index> distances) {
    for (Index item = 0; item < std::ssize(numbers); ++item) {
        Index number = numbers[item];
        Index distance = 0;
        for (Index known = item - 1;; ++distance) {
            while (known >= 0 && numbers[known] > number) {
                --known;
            }
            if (known >= 0 && numbers[known] == number) {
                number = firsts[known];
                distance += distances[known];
                break;
            }
            const Index before = chain.preceding(number);
            if (before == NONE) {
                break;
            }
            number = before;
        }
        firsts[item] = number;
        distances[item] = distance;
    }
}

Index wrapped_future(const Chain& chain, Index number, Index steps) {
    const auto walk = [&](Index most) {
        const Index capacity = std::ssize(chain.marks);
        Cursor cursor{number};
        for (Index slot = chain.slot(number); cursor.offset < most && (chain.marks[slot] & ENDS) == 0;) {
            const Index next = chain.successor(cursor.number, slot);
            if (next == NONE) {
                break;
            }
            slot += next - cursor.number;
            slot = slot < capacity ? slot : slot % capacity;  // A division would take most of the time.
            if (is_dead_end(chain.marks[slot])) {
                break;
            }
            cursor = {next, cursor.offset + 1};
        }
        return cursor;
    };
    const Cursor reached = walk(steps);
    if (reached.offset == steps) {
        return reached.number;
    }
    const Index wrapped = steps % (reached.offset + 1);
    return chain.links.empty() ? number + wrapped * chain.n_envs : walk(wrapped).number;
}

Index sequences(const Chain& chain, const SequenceRule& rule, std::span<const Index> starts, Index length,
                std::span<Index> steps) {
    Index filled = 0;
    for (const Index start : starts) {
        const auto row = steps.subspan(filled * length, length);
        Index place = is_step(chain, start) ? start : NONE;
        row[0] = place;
        for (Index step = 1; step < length && place != NONE; ++step) {
            place = next_step(chain, rule, place);
            row[step] = place;
        }
        filled += static_cast<Index>(place != NONE);
    }
    return filled;
}

void sequence_room(const Chain& chain, const SequenceRule& rule, std::span<std::uint32_t> room) {
    const Index lowest = 2 * chain.oldest;
    for (Index place = 2 * chain.count - 1; place >= lowest; --place) {
        room[place - lowest] = 0;
        if (is_step(chain, place)) {
            const Index next = next_step(chain, rule, place);
            room[place - lowest] = 1 + (next == NONE ? 0 : room[next - lowest]);
        }
    }
}

std::vector<Span> episodes(const Chain& chain) {
    std::vector<Span> spans;
    std::vector<Byte> is_seen(chain.count - chain.oldest);
    for (Index first = chain.oldest; first < chain.count; ++first) {
        Span span{first, first, 0};
        for (Index number = first; number != NONE && is_seen[number - chain.oldest] == 0;) {
            is_seen[number - chain.oldest] = 1;
            span.last = number;
            ++span.length;
            number = chain.following(number);
        }
        if (span.length > 0) {
            spans.push_back(span);
        }
    }
    return spans;
}

Index finished_length(const Chain& chain, Index first) {
    Index length = 0;
    Byte last_mark = 0;
    for (Index number = first; number != NONE; number = chain.following(number)) {
        last_mark = chain.mark(number);
        ++length;
    }
    return (last_mark & ENDS) != 0 && (last_mark & UNFINISHED) == 0 ? length : 0;
}

void stream_from(const Chain& chain, Index first, std::span<Index> numbers) {
    Index number = first;
    for (Index& each : numbers) {
        each = number;
        number = chain.successor(number, chain.slot(number));
    }
}

void fill_streams(const Links& links, Index capacity, Index oldest, std::span<std::uint32_t> streams) {
    for (Index at = std::ssize(streams) - 1; at >= 0; --at) {
        if (const Index step = links.get((oldest + at) % capacity, 0); step < std::ssize(streams) - at) {
            streams[at] = streams[at + step];
        }
    }
}

}  // namespace replaybank::walks
