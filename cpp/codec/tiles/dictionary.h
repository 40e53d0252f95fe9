// Finding a tile or a block in its dictionary, while a log is open.
#pragma once

#include <vector>

#include "codec/log.h"

namespace replaybank::tiles {

// An entry's first and last eight bytes, which may overlap.
struct Entry {
    Word first;
    Word last;

    bool operator==(const Entry&) const = default;

    Word hash() const {
        const Word mixed = (first ^ (first >> 31)) * 0x9E3779B97F4A7C15 + last;
        return (mixed ^ (mixed >> 31)) * 0x2545F4914F6CDD1D;
    }
};

// The hash table is a large part of an open log's memory, so it is nearly full and its slots are packed bit
// to bit. A slot has an id above a few bits of that entry's hash, so a search seldom reads a wrong entry.
class Dictionary {
public:
    // Use this array, whose first `*used` entries are filled.
    void attach(std::span<Byte> entries, Index entry_size, Index* used) {
        const Index room = std::ssize(entries) / entry_size;
        const Index slot_bits = static_cast<Index>(std::bit_width(static_cast<Word>(room - 1))) + TAG_BITS;
        const bool is_outgrown = static_cast<double>(room) > LAST_LOAD * static_cast<double>(slots_);
        const bool is_stale = is_outgrown || slot_bits > slot_bits_ || entry_size != entry_size_;
        entries_ = entries;
        entry_size_ = entry_size;
        used_ = used;
        if (is_stale) {
            slots_ = static_cast<Index>(static_cast<double>(room) / FIRST_LOAD) + 1;
            slot_bits_ = slot_bits;
            table_ = std::vector<Byte>(slots_ * slot_bits_ / 8 + 4);
            for (Index id = 1; id < *used; ++id) {
                search<false>(at(id), id);
            }
        }
    }

    bool has_room(Index count) const { return (*used_ + count) * entry_size_ <= std::ssize(entries_); }
    Index nbytes() const { return held_bytes(table_); }

    Entry at(Index id) const {
        const Byte* bytes = &entries_[id * entry_size_];
        return {load<Word>(bytes), load<Word>(bytes + entry_size_ - 8)};
    }

    // Start loading what a search for this entry begins with.
    void expect(Entry entry) const { prefetch(address_of(&table_[first_bit(entry.hash()) >> 3])); }

    // The entry's id. It is added if it is new, so there must be room.
    Index id_of(Entry entry) {
        if (entry == Entry{}) {
            return 0;
        }
        const Index id = search<true>(entry, *used_);
        if (id == *used_) {
            Byte* bytes = &entries_[id * entry_size_];
            store(bytes, entry.first);
            store(bytes + entry_size_ - 8, entry.last);
            ++*used_;
        }
        return id;
    }

private:
    // Size against the time of `add`: how full a new table can be, and how full any can get.
    static constexpr double FIRST_LOAD = 0.7;
    static constexpr double LAST_LOAD = 0.9;
    static constexpr Index TAG_BITS = 4;
    static constexpr std::uint32_t TAG_MASK = (1 << TAG_BITS) - 1;

    Index first_bit(Word hash) const {
        return slot_bits_ * static_cast<Index>(((hash >> 32) * static_cast<Word>(slots_)) >> 32);
    }

    // The entry's id. If it is not in the table, `new_id` is put there for it.
    template <bool MAY_BE_THERE>
    Index search(Entry entry, Index new_id) {
        const Word hash = entry.hash();
        const std::uint32_t tag = (hash >> 28) & TAG_MASK;
        // A write to the table could be to any member, for all that the compiler knows.
        Byte* const table = table_.data();
        const Index slot_bits = slot_bits_;
        const Index end = slots_ * slot_bits;
        const std::uint32_t mask = (1U << slot_bits) - 1;
        for (Index bit = first_bit(hash);; bit = bit + slot_bits < end ? bit + slot_bits : 0) {
            Byte* bytes = table + (bit >> 3);
            const auto bits = load<std::uint32_t>(bytes);
            const std::uint32_t slot = (bits >> (bit & 7)) & mask;
            if (slot == 0) {
                store(bytes, bits | (static_cast<std::uint32_t>(new_id << TAG_BITS) | tag) << (bit & 7));
                return new_id;
            }
            if (MAY_BE_THERE && (slot & TAG_MASK) == tag && at(slot >> TAG_BITS) == entry) {
                return slot >> TAG_BITS;
            }
        }
    }

    std::span<Byte> entries_;
    Index entry_size_ = 0;
    Index* used_ = nullptr;
    std::vector<Byte> table_;
    Index slots_ = 0;
    Index slot_bits_ = 0;
};

}  // namespace replaybank::tiles
