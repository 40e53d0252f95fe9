#include "storage/plain.h"

#include <algorithm>
#include <string_view>

namespace replaybank {
namespace {

const Byte* linked_row(const Byte* obs, const Byte* aside, LinkedRows::Link link, Index size) {
    return link >= 0 ? obs + link * size : aside + Index{~link} * size;
}

const Byte* row_at(const PlainRows& rows, Index slot, bool is_next) {
    if (!is_next) {
        return rows.obs + slot * rows.size;
    }
    return rows.links.empty() ? rows.second + slot * rows.size
                              : linked_row(rows.obs, rows.second, rows.links[slot], rows.size);
}

}  // namespace

LinkedRows::LinkedRows(Byte* obs, Byte* aside, std::span<Link> links, Index size, Index count)
    : obs_(obs), aside_(aside), links_(links), size_(size) {
    const auto written = links.first(std::min(count, capacity()));
    for (const Link link : written) {
        rows_aside_ = std::max(rows_aside_, -Index{link});
    }
    std::vector<bool> is_used(rows_aside_);
    for (const Link link : written) {
        if (link < 0) {
            is_used[~link] = true;
        }
    }
    for (Index row = rows_aside_ - 1; row >= 0; --row) {
        if (!is_used[row]) {
            free_.push_back(static_cast<Link>(row));
        }
    }
}

// Each new transition may free two rows, and takes one.
void LinkedRows::reserve(Index rows) {
    if (const std::size_t needed = free_.size() + rows + 1; needed > free_.capacity()) {
        free_.reserve(needed + needed / 2);
    }
}

void LinkedRows::match(Index first, std::span<const Index> envs, std::span<const Index> newest,
                       const Byte* obs, const Byte* next_obs, std::span<Index> before) {
    reserve(std::ssize(envs));
    last_.resize(std::max(last_.size(), newest.size()), NONE);
    for (Index item = 0; item < std::ssize(envs); ++item) {
        const Index env = envs[item];
        const Index last = last_[env] != NONE ? last_[env] : newest[env];
        last_[env] = first + item;
        before[item] = NONE;
        if (last >= std::max<Index>(first - capacity(), 0) && last < first + item) {
            const Byte* ended = last >= first ? next_obs + (last - first) * size_
                                              : linked_row(obs_, aside_, links_[last % capacity()], size_);
            before[item] = same_bytes(ended, obs + item * size_, size_) ? last : NONE;
        }
    }
    for (const Index env : envs) {
        last_[env] = NONE;
    }
}

void LinkedRows::match_within(Index first, const Byte* obs, const Byte* next_obs, std::span<Index> before) {
    reserve(std::ssize(before));
    std::vector<Index> waiting(std::bit_ceil(std::min<std::size_t>(16 * before.size(), 1 << 18)), NONE);
    const auto entry = [&](const Byte* row) -> Index& {
        const std::string_view bytes(reinterpret_cast<const char*>(row), size_);
        return waiting[std::hash<std::string_view>()(bytes) & (waiting.size() - 1)];
    };
    Index distance = 1;  // which seldom changes
    for (Index item = 0; item < std::ssize(before); ++item) {
        const Byte* row = obs + item * size_;
        const auto leads_here = [&](Index earlier) {
            return earlier >= 0 && same_bytes(next_obs + earlier * size_, row, size_);
        };
        Index& hashed = entry(row);
        const Index found = leads_here(hashed)            ? hashed
                            : leads_here(item - distance) ? item - distance
                                                          : NONE;
        before[item] = found == NONE ? NONE : first + found;
        distance = found == NONE ? distance : item - found;
        hashed = hashed == found ? NONE : hashed;
        entry(next_obs + item * size_) = item;
    }
}

void LinkedRows::release(Index slot) {
    if (links_[slot] < 0) {
        free_.push_back(~links_[slot]);
        links_[slot] = 0;
    }
}

void LinkedRows::append(Index first, const Byte* obs, const Byte* next_obs, std::span<const Index> before) {
    const Slots slot_of(capacity(), first);
    for (Index item = 0; item < std::ssize(before); ++item) {
        const Index slot = slot_of(first + item);
        release(slot);
        if (before[item] != NONE && before[item] > first + item - capacity()) {
            release(slot_of(before[item]));
            links_[slot_of(before[item])] = static_cast<Link>(slot);
        }
        Index row = rows_aside_;
        if (free_.empty()) {
            ++rows_aside_;
        } else {
            row = free_.back();
            free_.pop_back();
        }
        links_[slot] = static_cast<Link>(~row);
        copy_row(obs_ + slot * size_, obs + item * size_, size_);
        copy_row(aside_ + row * size_, next_obs + item * size_, size_);
    }
}

// Some rows are found before any is copied, so that their loads wait for memory together.
void take_rows(PlainRows rows, const Index* places, Index stride, Index count, Byte* out) {
    constexpr Index AT_ONCE = 64;
    const Slots slot_of(rows.capacity, places[0] >> 1);
    const Byte* found[AT_ONCE];
    for (Index done = 0; done < count; done += AT_ONCE) {
        const Index some = std::min(AT_ONCE, count - done);
        for (Index item = 0; item < some; ++item) {
            const Index place = places[(done + item) * stride];
            found[item] = place < 0 ? nullptr : row_at(rows, slot_of(place >> 1), (place & 1) != 0);
            prefetch(address_of(found[item]));
        }
        const auto copy = [&](Index size) __attribute__((always_inline)) {
            for (const Byte* row : std::span(found, some)) {
                row == nullptr ? clear_bytes(out, size) : copy_row(out, row, size);
                out += size;
            }
        };
        switch (rows.size) {  // A constant size makes each copy one instruction.
            case 4:
                copy(4);
                break;
            case 8:
                copy(8);
                break;
            case 16:
                copy(16);
                break;
            default:
                copy(rows.size);
        }
    }
}

}  // namespace replaybank
