#include "codec/matches/sources.h"

namespace replaybank::matches {
namespace {

constexpr double BYTES_SAVED = 0.22;  // for each byte of a picture that shared bits stand for

constexpr Word signed_shift(Word word, int bits) {
    return static_cast<Word>(static_cast<Index>(word) >> bits);
}

}  // namespace

Signature::Signature(const Byte* picture, Index size, Index pixel) {
    const auto limit = static_cast<Word>((RUNS << 32) / (size / pixel));
    Word total = 0;
    for (Index at = 0; at + LONG_SAMPLE <= size; at += pixel) {
        Word hash = long_hash(picture + at);
        hash = (hash ^ signed_shift(hash, 29)) * MIXER + 0x3C6EF372FE94F82B;
        total = 3 * total + signed_shift(hash, 3) + signed_shift(total, 40);
        const Word bit = (hash >> 21) % (64 * bits.size());
        bits[bit / 64] |= static_cast<Word>(hash >> 32 < limit) << (bit % 64);
    }
    digest = total;
}

Index Signature::shared_bits(const Signature& other) const {
    Index count = 0;
    for (std::size_t word = 0; word < bits.size(); ++word) {
        count += std::popcount(bits[word] & other.bits[word]);
    }
    return count;
}

Index RecentSources::add(const Source& source) {
    const Index entry = newest_ + 1;
    if (entry % kept_ == std::ssize(sources_)) {
        const Index size = std::min(entry + entry / 4 + 1, kept_);
        sources_.reserve(size);  // so that it takes no more than this
        sources_.resize(size);
    }
    sources_[entry % kept_] = source;
    newest_ = entry;
    return entry;
}

Choice RecentSources::best(const Search& search, Index own) const {
    const double per_bit = BYTES_SAVED * static_cast<double>(search.frame_size) / Signature::RUNS;
    Choice choice;
    // Gives whether it is all but certainly the same picture, which ends the search.
    const auto compare = [&](Index entry) {
        const Source& source = (*this)[entry];
        const bool is_shallow = source.depth <= search.most_depth;
        if (source.signature.digest == search.wanted.digest && is_shallow) {
            choice = {entry, static_cast<double>(search.frame_size), static_cast<double>(search.frame_size)};
            return true;
        }
        const double saving = static_cast<double>(source.signature.shared_bits(search.wanted)) * per_bit;
        const double worth = saving - TOKEN_PRICE * static_cast<double>(source.work);
        choice.most_saving = std::max(choice.most_saving, saving);
        if (worth > choice.worth && source.work <= search.most_work && is_shallow) {
            choice.entry = entry;
            choice.worth = worth;
        }
        return false;
    };

    const Index gone = std::max<Index>(newest_ - kept_, 0);
    const Index unsearched = std::max(newest_ - searched_, gone);
    for (Index entry = newest_; entry > unsearched; --entry) {
        if (compare(entry)) {
            return choice;
        }
    }
    for (const auto link : {&Source::parent_entry, &Source::lane_entry}) {
        Index entry = own;
        for (Index step = 0; step < OWN_RECENT && entry > gone; ++step) {
            if (entry <= unsearched && compare(entry)) {
                return choice;
            }
            entry = (*this)[entry].*link;
        }
    }
    return choice;
}

}  // namespace replaybank::matches
