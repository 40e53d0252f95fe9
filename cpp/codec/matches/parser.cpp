#include "codec/matches/parser.h"

#include <array>

#include "simd.h"

namespace replaybank::matches {
namespace {

// Size against speed: a token must save this many bytes beyond its own, and one that overlaps costs as much
// time as so many others.
constexpr Index TOKEN_CHARGE = 4;
constexpr Index OVERLAP_TOKENS = 6;
// By the size of a pixel: to multiply by this and drop 32 bits is to divide by that, but quicker.
constexpr Index RECIPROCALS[MAX_PIXEL + 1] = {0, 0x100000000, 0x80000000, 0x55555556, 0x40000000};

// A place's slot in each table. The short sample is 8 bytes, or 5 where a pixel is one byte.
template <Index BITS>
std::array<Word, 2> slots_of(const Byte* sample, Index pixel) {
    const Word short_hash = (load<Word>(sample) << (pixel == 1 ? 24 : 0)) * GOLDEN_RATIO;
    return {short_hash >> (64 - BITS), (long_hash(sample) >> (64 - BITS)) + (Word{1} << BITS)};
}

bool reaches(Index kind, Index shift, Index row) {
    const Index operand = shift - base(kind, row);
    return operand >= 0 && operand < Index{1} << 8 * operand_size(kind);
}

// The shortest kind with an operand that reaches so far, or NONE.
Index kind_for(Index source, Index shift, Index row) {
    if (reaches(NEAR_KINDS + source, shift, row)) {
        return NEAR_KINDS + source;
    }
    if (source == LEFT && reaches(NEAR_KINDS + ABOVE, shift, row)) {
        return NEAR_KINDS + ABOVE;
    }
    return reaches(FAR_KINDS + source, shift, row) ? FAR_KINDS + source : NONE;
}

}  // namespace

Parser::Parser(Index frame_size, const Form& form)
    : size_(frame_size),
      pixels_(frame_size / form.pixel),
      form_(form),
      hashes_(2 << HASH_BITS),
      record_(frame_size + 2 * WIDE) {}

void Parser::remember(Index source, Index begin, Index end) {
    const Index pixel = form_.pixel;
    const Byte* picture = sources_[source];
    std::int32_t* hashes = hashes_.data();
    for (Index place = begin; place < end && place * pixel + LONG_SAMPLE <= size_; ++place) {
        for (const Word slot : slots_of<HASH_BITS>(picture + place * pixel, pixel)) {
            hashes[slot] = static_cast<std::int32_t>((place + 1) << 2 | source);
        }
    }
}

Parser::Match Parser::best_match(Index at) {
    const Index pixel = form_.pixel;
    const Byte* here = sources_[LEFT] + at * pixel;
    Index candidates = NEAR_KINDS;
    if (at * pixel + LONG_SAMPLE <= size_) {
        for (const Word slot : slots_of<HASH_BITS>(here, pixel)) {
            const Index entry = hashes_.data()[slot];
            origins_[candidates] = {entry & 3, (entry >> 2) - 1 - at};
            candidates += static_cast<Index>(entry != 0);
        }
    }
    Match best;
    Index gain = 0;
    for (Index candidate = 0; candidate < candidates; ++candidate) {
        const auto [source, shift] = origins_[candidate];
        const Index most = std::min(pixels_ - at - std::max<Index>(shift, 0), MAX_LENGTH);
        if (at + shift < 0 || most <= best.length || sources_[source] == nullptr) {
            continue;
        }
        const Index bytes = simd::common_bytes(here, sources_[source] + (at + shift) * pixel, most * pixel);
        const Index same = (bytes * RECIPROCALS[pixel]) >> 32;
        if (same <= best.length) {
            continue;
        }
        const Index kind = candidate < NEAR_KINDS ? candidate : kind_for(source, shift, form_.row);
        const bool overlaps = source >= ABOVE && -shift < same && -shift * pixel < WIDE;
        const Index tokens = overlaps ? 1 + OVERLAP_TOKENS : 1;
        const Index saved = same * pixel - 2 - operand_size(kind) - TOKEN_CHARGE * tokens;
        if (saved > gain && kind != NONE) {
            gain = saved;
            best = {kind, same, shift, overlaps};
        }
    }
    return best;
}

Parsed Parser::parse(const Byte* picture, const Byte* parent, const Byte* key) {
    sources_[PARENT] = parent;
    sources_[KEY] = key;
    sources_[ABOVE] = picture;
    sources_[LEFT] = picture;
    for (Index kind = 0; kind < NEAR_KINDS; ++kind) {
        origins_[kind] = {source_of(kind), base(kind, form_.row)};
    }
    std::fill_n(hashes_.data(), 2 << HASH_BITS, 0);
    for (const Index source : {KEY, PARENT}) {
        remember(source, 0, sources_[source] == nullptr ? 0 : pixels_);
    }

    Byte* const start = record_.data();
    Byte* const end = start + size_ + 2 * WIDE;
    Byte* operands = start;
    Byte* tokens = end;
    Index literals = 0;
    Index work = 0;
    Index slot = 0;
    for (Index at = 0; at < pixels_;) {
        const Match match = best_match(at);
        const Index code = match.length < LONG ? match.length : LONG - 1 + match.length / LONG;
        const Index length = length_of(code);
        remember(LEFT, at, at + std::max<Index>(length, 1));
        if (length == 0) {
            ++at;
            ++literals;
            if (literals < MAX_LITERALS && at < pixels_) {
                continue;
            }
        }
        const Index literal_bytes = literals * form_.pixel;
        if ((operands - start) + literal_bytes + (end - tokens) + 4 >= size_) {
            return {{picture, picture + size_}, 0};
        }
        copy_bytes(operands, picture + at * form_.pixel - literal_bytes, literal_bytes);
        operands += literal_bytes;
        if (match.kind >= NEAR_KINDS) {
            store(operands, static_cast<std::uint16_t>(match.shift - base(match.kind, form_.row)));
            operands += operand_size(match.kind);
            origins_[slot] = {match.kind & 3, match.shift};
            slot = (slot + 1) & 3;
        }
        tokens -= 2;
        store(tokens, static_cast<std::uint16_t>(literals | match.kind << 4 | code << 8));
        at += length;
        literals = 0;
        work += match.overlaps ? 1 + OVERLAP_TOKENS : 1;
    }
    return {{start, std::copy(tokens, end, operands)}, work};
}

}  // namespace replaybank::matches
