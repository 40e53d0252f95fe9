// Checking records that come from a file, since the decoder checks no bounds.
#include "codec/matches/format.h"

namespace replaybank::matches {
namespace {

struct Origin {
    Index source;
    Index shift;
};

// Whether every copy stays within its picture.
bool is_sound(std::span<const Byte> record, const Link& link, Index pixels, const Form& form) {
    Origin recent[FIXED];
    std::fill_n(recent, FIXED, Origin{ABOVE, -form.row});
    Index operands = 0;
    Index tokens = std::ssize(record);
    Index slot = 0;
    for (Index at = 0; at < pixels;) {
        tokens -= 2;
        if (tokens < operands) {
            return false;
        }
        const Index token = load<std::uint16_t>(&record[tokens]);
        const Index kind = (token >> 4) & 15;
        const Index length = length_of(token >> 8);
        const Index extra = operand_size(kind);
        at += token & 15;
        operands += (token & 15) * form.pixel;
        if (operands + extra > tokens || at + length > pixels) {
            return false;
        }
        const Index operand = load<std::uint16_t>(&record[operands]) & ((1 << 8 * extra) - 1);
        const Origin origin = kind < FIXED ? recent[kind] : Origin{kind & 3, base(kind, form.row) + operand};
        if (extra > 0) {
            recent[slot] = origin;
            slot = (slot + 1) & 3;
        }
        const bool exists[4] = {link.parent > 0, link.key > 0, origin.shift < 0, origin.shift < 0};
        if (!exists[origin.source] || at + origin.shift < 0 || at + origin.shift > pixels - length) {
            return false;
        }
        at += length;
        operands += extra;
    }
    return operands == tokens;
}

}  // namespace

bool is_sound(const Log& log) {
    std::vector<Index> depths(log.links.size());
    for (Index number = 1; number < std::ssize(log.links); ++number) {
        const auto record = log.record(number);
        if (std::ssize(record) == log.frame_size()) {
            continue;
        }
        const Link& link = log.links[number];
        depths[number] = depths[link.parent] + 1;
        if (depths[number] > MAX_CHAIN ||
            !is_sound(record, link, log.frame_size() / log.form.pixel, log.form)) {
            return false;
        }
    }
    return true;
}

void mark_sources(std::span<const Link> links, std::span<bool> is_kept) {
    for (Index number = std::ssize(is_kept) - 1; number > 0; --number) {
        if (is_kept[number]) {
            is_kept[links[number].parent] = true;
            is_kept[links[number].key] = true;
        }
    }
}

}  // namespace replaybank::matches
