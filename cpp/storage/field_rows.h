// The rows of a field's file. Each has a header, so that one which is old, torn or damaged is caught.
#pragma once

#include "bytes.h"

namespace replaybank::field_rows {

struct Header {
    Word checksum;
    Index number;   // of its transition
    Index session;  // of its writer
};

constexpr Index HEADER = sizeof(Header);

enum State : Byte { SOUND, OTHER, BROKEN };

// What a writer puts on its rows, or a reader expects.
struct Seal {
    Index session;  // a reader accepts earlier ones too
    Index salt;     // the bank's
};

constexpr Word mixed(Word word, Word position) {
    const Word product = (word ^ (position * 0x3C6EF372FE94F82B)) * 0x2545F4914F6CDD1D;
    return product ^ (product >> 32);
}

// Each word is mixed one to one, so a change within any single word changes the sum.
inline Word checksum(std::span<const Byte> values, Index number, const Seal& seal) {
    Word total = mixed(seal.salt, 1) + mixed(number, 2) + mixed(seal.session, 3);
    const std::size_t words = values.size() / 8;
    for (std::size_t word = 0; word < words; ++word) {
        total += mixed(load<Word>(&values[8 * word]), word + 5);
    }
    Word last = 0;
    std::memcpy(&last, values.data() + 8 * words, values.size() % 8);
    return total + mixed(last, 4);
}

// Give a row its header.
inline void sign(std::span<Byte> row, Index number, const Seal& seal) {
    store(row.data(), Header{checksum(row.subspan(HEADER), number, seal), number, seal.session});
}

// Another process may be writing the row, so it is the copy that is checked.
inline State read(const Byte* row, Index number, const Seal& seal, std::span<Byte> values) {
    const auto header = load<Header>(row);
    copy_bytes(values.data(), row + HEADER, std::ssize(values));
    if (header.checksum != checksum(values, header.number, {header.session, seal.salt})) {
        return BROKEN;
    }
    return header.number == number && header.session <= seal.session ? SOUND : OTHER;
}

}  // namespace replaybank::field_rows
