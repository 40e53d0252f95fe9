#include "codec/matches/encoder.h"

#include "codec/colours.h"

namespace replaybank::matches {
namespace {

// Size against speed: the regret at which a frame is stored raw, over the bytes that this adds.
constexpr double PATIENCE = 1.3;
constexpr Index PIXELS_PER_TOKEN = 100;  // copying so many takes as long as decoding a token
constexpr Index MAX_WORK = 2400;         // tokens that a frame may need, for each 4,096 pixels
// Size against the time of `add`: how many of the newest pictures of each sort are compared.
constexpr Index SEARCHED_CODED = 384;
constexpr Index SEARCHED_RAW = 128;

}  // namespace

Encoder::Encoder(Index lanes)
    : lanes_(lanes),
      coded_(SEARCHED_CODED, RecentSources::OWN_RECENT * lanes),
      raw_(SEARCHED_RAW, 2 * lanes) {}

// The parent is the best picture of either sort. The key is the raw picture that adds the most to it.
Encoder::Plan Encoder::plan(const Signature& signature, const Lane& lane) const {
    const Index pixels = log.frame_size() / log.form.pixel;
    Search search{signature, log.frame_size(), MAX_WORK * std::max<Index>(pixels, 4096) / 4096,
                  MAX_CHAIN - 1};
    const Choice coded = coded_.best(search, lane.last_coded);
    const Choice raw = raw_.best(search, lane.last_raw);
    Plan plan;
    plan.forgone = std::max(coded.most_saving, raw.most_saving) - std::max(coded.worth, raw.worth);
    if (coded.worth > raw.worth) {
        plan.parent = coded_[coded.entry];
        plan.parent_entry = coded.entry;
    } else if (raw.entry > 0) {
        plan.parent = raw_[raw.entry];
    }
    for (std::size_t word = 0; word < signature.bits.size(); ++word) {
        search.wanted.bits[word] &= ~plan.parent.signature.bits[word];
    }
    if (const Index entry = raw_.best(search, lane.last_raw).entry; entry > 0) {
        plan.key = raw_[entry].picture;
    }
    return plan;
}

// Gives its number, or NONE if its record has no room.
Index Encoder::add_picture(const Byte* picture, Lane& lane, Canvases& canvases, Parser& parser) {
    const Index size = log.frame_size();
    const Signature signature(picture, size, log.form.pixel);
    const Plan chosen = plan(signature, lane);
    const Byte* parent = canvases.picture(log, chosen.parent.picture);
    if (parent != nullptr && same_bytes(picture, parent, size)) {
        return chosen.parent.picture;
    }
    const Parsed parsed =
        parser.parse(picture, parent, chosen.key > 0 ? log.record(chosen.key).data() : nullptr);
    const Index length = std::ssize(parsed.record);
    const Index work = parsed.work + size / log.form.pixel / PIXELS_PER_TOKEN;
    const auto regret = static_cast<Index>(chosen.forgone + TOKEN_PRICE * static_cast<double>(work));
    const bool is_raw =
        static_cast<double>(lane.regret + regret) >= PATIENCE * static_cast<double>(size - length);
    const auto record = is_raw ? std::span(picture, picture + size) : parsed.record;
    FreeSpace& space = is_raw ? *raw_space : *coded_space;
    if (!space.has(std::ssize(record))) {
        return NONE;
    }

    const Index number = usage->pictures;
    Link link{0, 0, static_cast<std::uint32_t>(log.links[number - 1].end + record.size())};
    if (is_raw) {
        lane.last_raw = raw_.add({signature, number, 0, 0, 0, lane.last_raw});
        lane.regret = 0;
    } else {
        const Source& from = chosen.parent;
        lane.last_coded = coded_.add(
            {signature, number, from.work + work, from.depth + 1, chosen.parent_entry, lane.last_coded});
        lane.regret += regret;
        link.parent = static_cast<std::uint32_t>(from.picture);
        link.key = static_cast<std::uint32_t>(chosen.key);
    }
    log.addresses[number] = space.put(record);
    log.links[number] = link;
    usage->pictures = number + 1;
    const auto share_of_raw = static_cast<Index>(static_cast<double>(regret) / PATIENCE);
    usage->amortized_bytes += std::min(length + share_of_raw, size) + static_cast<Index>(sizeof(Link));
    return number;
}

Index Encoder::encode(std::span<const NewFrame> frames) {
    const Index size = log.frame_size();
    Canvases canvases(size);
    Parser parser(size, log.form);
    const Scratch<Byte> woven(size);
    Index done = 0;
    for (const NewFrame& frame : frames) {
        const bool has_offsets = log.links[usage->pictures - 1].end + size <= 0xFFFFFFFF;
        if (counts[frame.lane] + 1 >= log.index_width || usage->pictures >= std::ssize(log.addresses) ||
            !has_offsets) {
            break;
        }
        Index number = 0;
        if (!is_blank(frame.pixels, size)) {
            if (log.form.is_planar) {
                colours::to_pixels(frame.pixels, size, woven.data());
            }
            const Byte* picture = log.form.is_planar ? woven.data() : frame.pixels;
            number = add_picture(picture, lanes_[frame.lane], canvases, parser);
        }
        if (number == NONE) {
            break;
        }
        log.entries(frame.lane)[counts[frame.lane] + 1] = static_cast<std::uint32_t>(number);
        ++counts[frame.lane];
        ++done;
    }
    return done;
}

}  // namespace replaybank::matches
