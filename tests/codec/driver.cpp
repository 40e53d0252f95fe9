// The codecs with no Python, so that they can run on an emulated processor.
//
// The arguments are a frame's height and width in bytes, the bytes of a pixel, and 1 if it is planar. Frames
// come from stdin. Each codec encodes them, checks that they decode, and prints a hash of all that it stored.
// To add a codec, write a function like `tile_log` and list it in `main`.
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <numeric>
#include <string>

#include "codec/matches/encoder.h"
#include "codec/raw.h"
#include "codec/rice/frames.h"
#include "codec/tiles/encoder.h"
#include "storage/reader.h"

namespace driver {

using namespace replaybank;

constexpr Index LANES = 2;

struct Film {
    Index height;
    Index width;
    Index pixel;
    bool is_planar;
    std::vector<Byte> bytes;

    Index frame_size() const { return height * width; }
    Index count() const { return std::ssize(bytes) / frame_size(); }
    const Byte* frame(Index number) const { return &bytes[number * frame_size()]; }
};

void check(bool condition, const char* name, const char* problem) {
    if (!condition) {
        std::fprintf(stderr, "%s: %s\n", name, problem);
        std::exit(1);
    }
}

// Stands in for Python's log. Its arrays are so large that none has to grow.
class Arrays {
public:
    explicit Arrays(const Film& film) : film(film), room(4 * std::ssize(film.bytes) + 4096) {}

    // An array that is part of the saved form.
    template <class T>
    std::span<T> stored(Index count) {
        return add<T>(stored_, count);
    }

    // One that differs from run to run, as addresses do.
    template <class T>
    std::span<T> working(Index count) {
        return add<T>(working_, count);
    }

    FreeSpace* space() {
        FreeSpace* space = working<FreeSpace>(1).data();
        *space = {address_of(stored<Byte>(room + CACHE_LINE).data()), room, 0};
        return space;
    }

    FrameLog frame_log(Codec codec) {
        const Index entries = film.count() + 2;
        const auto index = stored<std::uint32_t>(LANES * entries);
        return {codec, film.height, film.width, LANES, entries, index, stored<Byte>(LANES * room + 1)};
    }

    LaneLog lane_log(Codec codec) {
        const auto starts = working<Index>(LANES + 1);
        for (Index lane = 0; lane <= LANES; ++lane) {
            starts[lane] = lane * room;
        }
        return {frame_log(codec), starts};
    }

    RecordLog record_log(Codec codec) {
        const LaneLog log = lane_log(codec);
        return {log, working<Index>(std::ssize(log.index))};
    }

    void print_hash(const char* name) const {
        Word hash = 0;
        for (const auto& words : stored_) {
            for (const Word word : words) {
                hash = (std::rotl(hash, 23) ^ word) * 0x9E3779B97F4A7C15;
            }
        }
        std::printf("%s %016llx\n", name, static_cast<unsigned long long>(hash));
    }

    const Film& film;
    const Index room;

private:
    template <class T>
    static std::span<T> add(std::deque<std::vector<Word>>& arrays, Index count) {
        auto& words = arrays.emplace_back(count * sizeof(T) / sizeof(Word) + 1);
        return {reinterpret_cast<T*>(words.data()), static_cast<std::size_t>(count)};
    }

    std::deque<std::vector<Word>> stored_;
    std::deque<std::vector<Word>> working_;
};

// Each lane gets one half of the film.
void round_trip(const char* name, Arrays& arrays, Encoder& encoder, const FrameLog& log) {
    const Film& film = arrays.film;
    encoder.counts = arrays.stored<Index>(LANES);
    encoder.frame_size = film.frame_size();
    std::vector<Run> runs;
    for (Index number = 0; number < film.count(); ++number) {
        const NewFrame frame{film.frame(number), number * LANES / film.count()};
        check(encoder.encode({&frame, 1}) == 1, name, "an array is too small");
        runs.push_back({0, frame.lane, encoder.counts[frame.lane]});
    }
    Reader reader(1);
    reader.add_log(log, nullptr);
    std::vector<Index> order(runs.size());
    std::iota(order.rbegin(), order.rend(), 0);
    std::vector<Byte> decoded(film.bytes.size());
    Decoding decoding(reader, {{}, 0, runs, 1, order, decoded.data(), film.frame_size(), 0}, 2);
    decoding.decode();
    decoding.finish();
    check(decoded == film.bytes, name, "the frames do not come back");
    arrays.print_hash(name);
}

void tile_log(Arrays arrays) {
    const Film& film = arrays.film;
    std::vector<std::uint32_t> origins;
    for (Index top = 0; top < film.height; top += tiles::SIDE) {
        for (Index left = 0; left < film.width; left += tiles::SIDE) {
            const Index row = std::min(top, film.height - tiles::SIDE);
            origins.push_back(row * film.width + std::min(left, film.width - tiles::SIDE));
        }
    }
    const Index blocks = film.count() * std::ssize(origins) + 1;
    const tiles::Widths widths{4, tiles::WIDE_BITS, tiles::WIDE_BITS};
    const tiles::Log log{arrays.lane_log(Codec::tiles),
                         arrays.stored<Byte>(4 * blocks * tiles::TILE_BYTES),
                         arrays.stored<Byte>(blocks * widths.block_size()),
                         arrays.stored<std::uint32_t>(std::ssize(origins)),
                         origins,
                         widths};
    tiles::Usage usage;
    tiles::Encoder encoder;
    encoder.attach(log, usage);
    round_trip("tiles", arrays, encoder, log);
}

void match_log(Arrays arrays) {
    const Film& film = arrays.film;
    const Index row = film.is_planar ? film.width : film.width / film.pixel;
    matches::Usage usage;
    matches::Encoder encoder(LANES);
    encoder.log = {arrays.frame_log(Codec::matches),
                   arrays.stored<matches::Link>(film.count() + 2),
                   arrays.working<Index>(film.count() + 2),
                   {film.pixel, film.is_planar, row}};
    encoder.usage = &usage;
    encoder.coded_space = arrays.space();
    encoder.raw_space = arrays.space();
    round_trip("matches", arrays, encoder, encoder.log);
}

void rice_log(Arrays arrays) {
    rice::Usage usage;
    rice::Encoder encoder;
    encoder.log = {arrays.record_log(Codec::rice), arrays.stored<Byte>(arrays.room),
                   arrays.stored<std::uint32_t>(arrays.film.count() + 2)};
    encoder.usage = &usage;
    encoder.space = arrays.space();
    round_trip("rice", arrays, encoder, encoder.log);
}

void raw_log(Arrays arrays) {
    raw::Encoder encoder;
    encoder.log = arrays.record_log(Codec::raw);
    encoder.space = arrays.space();
    round_trip("raw", arrays, encoder, encoder.log);
}

// zstd itself is Python's, so only the filters before it are ours.
void zstd_filters(Arrays arrays) {
    const Film& film = arrays.film;
    std::vector<Index> filters{zstd::LEFT, zstd::ABOVE};
    if (film.pixel == 3) {
        filters.push_back(film.is_planar ? zstd::RGB | zstd::ABOVE : zstd::PLAIN);
        filters.push_back(film.is_planar ? zstd::PLANE_PALETTE : zstd::PIXEL_PALETTE);
    }
    for (const Index pixel : {2, 4, 8}) {
        if (film.width % pixel == 0) {
            filters.push_back(zstd::EDGES + pixel);
        }
    }
    const std::span frame(film.frame(0), film.frame_size());
    for (const Index filter : filters) {
        Byte* filtered = arrays.stored<Byte>(zstd::filtered_size(filter, film.frame_size())).data();
        if (const Index size = zstd::apply_filter(filter, frame, film.width, filtered); size != NONE) {
            std::vector<Byte> undone(frame.size());
            zstd::undo_filter(filter, {filtered, filtered + size}, film.width, undone);
            check(std::ranges::equal(undone, frame), "zstd", "a filter cannot be undone");
        }
    }
    arrays.print_hash("zstd");
}

// The floats that bytes stand for.
void scales(Arrays arrays) {
    const Index size = arrays.film.frame_size();
    for (const Index float_size : {4, 8}) {
        const Scale scale{255, 1.7, -0.3, float_size};
        Byte* floats = arrays.stored<Byte>(size * float_size).data();
        widen(scale, arrays.film.frame(0), size, floats);
        narrow(scale, floats, size, arrays.stored<Byte>(size).data());
    }
    arrays.print_hash("scales");
}

}  // namespace driver

int main(int count, char** arguments) {
    using namespace driver;
    check(count == 5, "usage", "driver HEIGHT WIDTH PIXEL IS_PLANAR < frames");
    const auto number = [&](int at) { return std::stol(arguments[at]); };
    Film film{number(1), number(2), number(3), number(4) != 0, {}};
    for (int byte = std::getchar(); byte != EOF; byte = std::getchar()) {
        film.bytes.push_back(static_cast<Byte>(byte));
    }
    for (const auto test : {tile_log, match_log, rice_log, raw_log, zstd_filters, scales}) {
        test(Arrays(film));
    }
}
