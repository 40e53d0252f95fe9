#include "codec/rice/frames.h"

#include <algorithm>

#include "simd.h"

namespace replaybank::rice {

// Room for a key, for a frame, and for what `read` needs besides. Each picture lies after zeros.
class Workspace {
public:
    explicit Workspace(Index frame_size)
        : half_(round_up(frame_size, GROUP) + 2 * GROUP), memory_(5 * half_ + GROUP) {
        frame()[-1] = 0;
    }

    Byte* key() const { return aligned() + half_; }
    Byte* frame() const { return aligned() + 3 * half_; }
    Byte* spare() const { return aligned() + 4 * half_; }

    // How far back a key's guide lies: the fewest rows that clear the group itself.
    static Index above(Index kind, Index width) {
        return round_up(GROUP, kind == colours::PIXELS ? width / 3 : width);
    }

    void read_key(const Log& log, Index number) {
        const auto record = log.key(number);
        if (record.data() != shown_key_) {
            const Index back = above(record[0], log.width);
            clear_bytes(key() - back, back);
            read(record.subspan(1), log.groups(), key() - back, key(), spare());
            shown_key_ = record.data();
        }
    }

private:
    Byte* aligned() const { return memory_.data() + (-address_of(memory_.data()) & (GROUP - 1)); }

    Index half_;
    Scratch<Byte> memory_;
    const Byte* shown_key_ = nullptr;
};

namespace {

constexpr Index KEY_NUMBER = 2;         // bytes
constexpr Index SEARCHED = 1024;        // of the newest keys, for a guide
constexpr Byte FAR_APART = 4;           // bytes that differ by this much or more are just different
constexpr double WORTH_A_GUIDE = 0.85;  // a frame that its guide shrinks less becomes a key, to guide others

Index distance(const Byte* left, const Byte* right) {
    using simd::Bytes;
    Bytes total{};  // It cannot overflow.
    for (Index at = 0; at < colours::SAMPLES; at += simd::WIDTH) {
        const auto a = load<Bytes>(left + at);
        const auto b = load<Bytes>(right + at);
        const Bytes gap = (a > b ? a : b) - (a > b ? b : a);
        const Bytes most = Bytes{} + FAR_APART;
        total += gap < most ? gap : most;
    }
    return simd::sum(total);
}

std::vector<Byte> key_number(Index key) {
    return {static_cast<Byte>(key), static_cast<Byte>(key >> 8)};
}

void append_code(std::vector<Byte>& record, const Byte* picture, const Byte* guide,
                 std::span<const Byte> modes) {
    const std::size_t room = 2 * GROUP * modes.size();
    const Scratch<Byte> code(static_cast<Index>(room));
    record.insert(record.end(), code.data(), code.data() + write(picture, guide, modes, {code.data(), room}));
}

}  // namespace

Index Encoder::nearest_key(const Thumbnail& thumbnail, colours::Kind kind) const {
    Index nearest = NONE;
    Index least = FAR_APART * colours::SAMPLES;
    for (Index key = std::max<Index>(usage->keys - SEARCHED, 0); key < usage->keys; ++key) {
        const Index found = distance(thumbnail.data(), thumbnails_[key % SEARCHED].data());
        if (found <= least && log.key(key)[0] == kind) {
            nearest = key;
            least = found;
        }
    }
    return nearest;
}

Encoder::Coded Encoder::code(const Byte* frame, Workspace& work) const {
    const Index size = log.frame_size();
    Coded coded{};
    if (is_blank(frame, size)) {
        return coded;
    }
    const colours::Kind kind = colours::guess(frame, log.height, log.width);
    const Index above = Workspace::above(kind, log.width);
    Byte* picture = work.frame();
    clear_bytes(picture - above, above);
    clear_bytes(picture + size, log.groups() * GROUP - size);
    colours::split(kind, frame, size, picture);
    for (Index number = 0; number < colours::SAMPLES; ++number) {
        coded.thumbnail[number] = frame[colours::sample_at(number, size)];
    }

    std::vector<Byte> modes(log.groups());
    const Index bits_alone = plan(picture, picture - above, modes);
    if (const Index guide = nearest_key(coded.thumbnail, kind); guide != NONE) {
        work.read_key(log, guide);
        coded.record = key_number(guide);
        if (same_bytes(picture, work.key(), size)) {
            return coded;
        }
        std::vector<Byte> guided_modes(log.groups());
        const Index bits = plan(picture, work.key(), guided_modes);
        if (static_cast<double>(bits) < WORTH_A_GUIDE * static_cast<double>(bits_alone)) {
            append_code(coded.record, picture, work.key(), guided_modes);
            return coded;
        }
    }
    coded.record = key_number(usage->keys);
    coded.key = {kind};
    append_code(coded.key, picture, picture - above, modes);
    return coded;
}

bool Encoder::has_room(Index lane) {
    const Index key_end = log.key_ends[usage->keys] + wanted_key();
    const bool key_fits = usage->keys + 1 < std::ssize(log.key_ends) && key_end <= std::ssize(log.keys);
    const bool record_fits = space->has(std::ssize(coded_->record));
    return record_fits && (coded_->key.empty() || key_fits) && counts[lane] + 1 < log.index_width;
}

void Encoder::add_key() {
    const Index number = usage->keys;
    if (number % SEARCHED == std::ssize(thumbnails_)) {
        const Index size = std::min<Index>(std::ssize(log.key_ends), SEARCHED);
        thumbnails_.reserve(size);  // so that it takes no more than this
        thumbnails_.resize(size);
    }
    thumbnails_[number % SEARCHED] = coded_->thumbnail;
    std::copy(coded_->key.begin(), coded_->key.end(), log.keys.begin() + log.key_ends[number]);
    log.key_ends[number + 1] = static_cast<std::uint32_t>(log.key_ends[number] + coded_->key.size());
    usage->keys = number + 1;
}

Index Encoder::encode(std::span<const NewFrame> frames) {
    Workspace work(log.frame_size());
    Index done = 0;
    for (const NewFrame& frame : frames) {
        if (!coded_) {
            coded_ = code(frame.pixels, work);
        }
        if (!has_room(frame.lane)) {
            break;
        }
        if (!coded_->key.empty()) {
            add_key();
        }
        log.enter(frame.lane, space->put(coded_->record), std::ssize(coded_->record), counts);
        coded_.reset();
        ++done;
    }
    return done;
}

void decode(const Request& request) {
    Workspace work(request.largest_frame);
    const auto serve = [&](const Log& log, WantedFrame wanted) {
        const Index size = log.frame_size();
        const auto record = log.record(wanted.lane, wanted.frame);
        if (wanted.twin != nullptr) {
            copy_bytes(wanted.target, wanted.twin, size);
            return;
        }
        if (record.empty()) {
            clear_bytes(wanted.target, size);
            return;
        }
        const Index number = load<std::uint16_t>(record.data());
        work.read_key(log, number);
        const Byte* picture = work.key();
        if (std::ssize(record) > KEY_NUMBER) {
            read(record.subspan(KEY_NUMBER), log.groups(), work.key(), work.frame(), work.spare());
            picture = work.frame();
        }
        colours::join(static_cast<colours::Kind>(log.key(number)[0]), picture, size, wanted.target);
    };
    for (Index turn = 0; turn < std::ssize(request.order); ++turn) {
        for_each_frame<Log>(request, Codec::rice, turn, serve);
    }
}

bool is_sound(const Log& log, std::span<const Index> counts) {
    for (Index number = 0; number + 1 < std::ssize(log.key_ends); ++number) {
        if (!is_sound(log.key(number).subspan(1), log.groups())) {
            return false;
        }
    }
    for (Index lane = 0; lane < log.lanes; ++lane) {
        for (Index frame = 0; frame < counts[lane]; ++frame) {
            const auto record = log.record(lane, frame);
            if (std::ssize(record) > KEY_NUMBER && !is_sound(record.subspan(KEY_NUMBER), log.groups())) {
                return false;
            }
        }
    }
    return true;
}

}  // namespace replaybank::rice
