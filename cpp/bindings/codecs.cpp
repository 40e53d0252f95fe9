// Views of logs, their encoders, and the checks and copies that work on whole logs.
#include "bindings/logs.h"
#include "codec/lanes.h"
#include "codec/matches/encoder.h"
#include "codec/raw.h"
#include "codec/tiles/encoder.h"
#include "codec/zstd.h"

namespace replaybank::bindings {
namespace {

// Reads a log's members, and notes the arrays that must stay alive.
struct Members {
    nb::handle log;
    nb::dict kept;

    template <Name NAME, class Item, class Number = std::remove_const_t<Item>>
    std::span<Item> array() {
        const Array<Item, Number> found(member<NAME>(log), Access::borrow);
        kept[NAME.text] = found.array.object;
        return found;
    }

    template <Name NAME>
    void keep() {
        kept[NAME.text] = member<NAME>(log);
    }

    FrameLog frame_log(Codec codec) {
        keep<"counts">();
        const AnyArray index(member<"index">(log));
        return {codec,           whole_member<"height">(log),     whole_member<"width">(log), index.length(0),
                index.length(1), array<"index", std::uint32_t>(), array<"data", Byte>()};
    }

    LaneLog lane_log(Codec codec) { return {frame_log(codec), array<"starts", const Index>()}; }

    RecordLog record_log(Codec codec) {
        keep<"chunks">();
        return {lane_log(codec), array<"addresses", Index>()};
    }

    tiles::Log tile_log() {
        keep<"usage">();
        keep<"widths">();
        const nb::object widths = member<"widths">(log);
        return {lane_log(Codec::tiles),
                array<"tiles", Byte>(),
                array<"blocks", Byte>(),
                array<"base", std::uint32_t>(),
                array<"origins", const std::uint32_t>(),
                {whole_member<"change_size">(widths), whole_member<"block_bits">(widths),
                 whole_member<"tile_bits">(widths)}};
    }

    matches::Log match_log() {
        keep<"usage">();
        keep<"coded_chunks">();
        keep<"raw_chunks">();
        const nb::object form = member<"form">(log);
        return {frame_log(Codec::matches),
                array<"links", matches::Link, std::uint32_t>(),
                array<"addresses", Index>(),
                {whole_member<"pixel">(form), nb::cast<bool>(member<"is_planar">(form)),
                 whole_member<"row">(form)}};
    }

    rice::Log rice_log() {
        keep<"usage">();
        return {record_log(Codec::rice), array<"keys", Byte>(), array<"key_ends", std::uint32_t>()};
    }

    RecordLog raw_log() { return record_log(Codec::raw); }
    RecordLog zstd_log() { return record_log(Codec::zstd); }
};

nb::object usage_of(const View<tiles::Log>& view) {
    const auto& usage = nb::cast<const tiles::Usage&>(view.kept["usage"]);
    return nb::make_tuple(usage.tiles, usage.blocks, usage.has_base);
}

nb::object usage_of(const View<matches::Log>& view) {
    return nb::cast(nb::cast<const matches::Usage&>(view.kept["usage"]).pictures);
}

nb::object usage_of(const View<rice::Log>& view) {
    return nb::cast(nb::cast<const rice::Usage&>(view.kept["usage"]).keys);
}

nb::object usage_of(const View<RecordLog>& /*view*/) {
    return nb::none();
}

// How much the log holds now: its counts, and how much of its codec's own arrays is in use.
template <class Log>
nb::tuple extent_of(const View<Log>& view) {
    const auto counts = AnyArray(view.kept["counts"]).bytes();
    return nb::make_tuple(nb::bytes(counts.data(), counts.size()), usage_of(view));
}

template <class Log>
nb::class_<View<Log>, FrameLog> bind_view(nb::module_& module, const char* name) {
    return nb::class_<View<Log>, FrameLog>(module, name)
        .def_ro("members", &View<Log>::kept)
        .def("extent", extent_of<Log>);
}

template <auto READ>
auto view_of(nb::handle log) {
    Members members{log, {}};
    const auto found = (members.*READ)();
    return View<std::remove_const_t<decltype(found)>>{found, members.kept};
}

void bind_views(nb::module_& module) {
    const nb::class_<FrameLog> base(module, "LogView");
    module.def("extents_of", [](const nb::list& views) {
        nb::list extents;
        for (const nb::handle view : views) {
            extents.append(call_method<"extent">(view));
        }
        return extents;
    });
    bind_view<tiles::Log>(module, "TileView")
        .def("fault", [](const View<tiles::Log>& view, nb::handle given) {
            const Array<const Index> counts(given);
            expect(counts.count() == view.lanes && all_below(counts, view.index_width),
                   "The counts do not match the log.");
            const char* fault = nullptr;
            without_gil(std::ssize(view.data), [&] { fault = tiles::fault_of(view, counts); });
            return nb::str(fault == nullptr ? "" : fault);
        });
    bind_view<matches::Log>(module, "MatchView").def("is_sound", [](const View<matches::Log>& view) {
        bool is_sound = false;
        without_gil([&] { is_sound = matches::is_sound(view); });
        return is_sound;
    });
    bind_view<rice::Log>(module, "RiceView")
        .def("is_sound", [](const View<rice::Log>& view, nb::handle given) {
            const Array<const Index> counts(given);
            bool is_sound = false;
            without_gil([&] { is_sound = rice::is_sound(view, counts); });
            return is_sound;
        });
    bind_view<RecordLog>(module, "RecordView");
    module.def("tile_view", view_of<&Members::tile_log>);
    module.def("match_view", view_of<&Members::match_log>);
    module.def("rice_view", view_of<&Members::rice_log>);
    module.def("raw_view", view_of<&Members::raw_log>);
    module.def("zstd_view", view_of<&Members::zstd_log>);
}

// What every encoder takes of its log. The view keeps all alive but the log itself, which holds the encoder.
template <class Log, class Own>
const Log& attach(Owning<Own>& encoder, nb::handle log) {
    const nb::object view = member<"view">(log);
    const Array<Index> counts(member<"counts">(log));
    const Log& found = nb::cast<const View<Log>&>(view);
    expect(counts.count() == found.lanes, "A log's counts do not match its lanes.");
    encoder.counts = counts;
    encoder.frame_size = found.frame_size();
    encoder.kept = view;
    return found;
}

template <class T, Name NAME>
T* pointer_to(nb::handle log) {
    return nb::cast<T*>(member<NAME>(log));
}

Index encode(Encoder& encoder, nb::handle given_frames, nb::handle given_lanes) {
    const Array<const Byte> pixels(given_frames);
    const Array<const Index> lanes(given_lanes);
    expect(
        pixels.count() == lanes.count() * encoder.frame_size && all_below(lanes, std::ssize(encoder.counts)),
        "The frames do not match their lanes.");
    std::vector<NewFrame> frames;
    frames.reserve(lanes.size());
    for (Index number = 0; number < lanes.count(); ++number) {
        frames.push_back({&pixels[number * encoder.frame_size], lanes[number]});
    }
    Index done = 0;
    without_gil([&] { done = encoder.encode(frames); });
    return done;
}

void bind_tile_encoder(nb::module_& module) {
    nb::class_<tiles::Usage>(module, "TileUsage")
        .def(nb::init<Index, Index, bool>())
        .def_ro("tiles", &tiles::Usage::tiles)
        .def_ro("blocks", &tiles::Usage::blocks)
        .def_ro("has_base", &tiles::Usage::has_base);

    using Merge = Owning<tiles::Merge>;
    nb::class_<Merge>(module, "TileMerge")
        .def("__init__",
             [](Merge* self, nb::handle view, nb::handle given_lanes, nb::handle given_frames) {
                 const auto& source = nb::cast<const View<tiles::Log>&>(view);
                 const Array<const Index> lanes(given_lanes);
                 const Array<const Index> frames(given_frames);
                 expect(lanes.size() == frames.size() && all_below(lanes, source.lanes) &&
                            all_below(frames, source.index_width - 1),
                        "The log does not have these frames.");
                 new (self) Merge{{source, lanes, frames},
                                  nb::make_tuple(view, lanes.array.object, frames.array.object)};
             })
        .def_prop_ro("done", [](const Merge& merge) { return merge.done; });

    using Own = Owning<tiles::Encoder>;
    nb::class_<Own, Encoder>(module, "TileEncoder")
        .def(nb::init<>())
        .def("attach",
             [](Own& encoder, nb::handle log) {
                 const auto& view = attach<tiles::Log>(encoder, log);
                 tiles::Usage* usage = pointer_to<tiles::Usage, "usage">(log);
                 encoder.attach(view, *usage);
             })
        .def("merge", [](Own& encoder, Merge& merge) {
            bool is_finished = false;
            without_gil([&] { is_finished = encoder.merge(merge); });
            return is_finished;
        });
}

void bind_match_encoder(nb::module_& module) {
    nb::class_<matches::Usage>(module, "MatchUsage")
        .def(nb::init<>())
        .def_rw("pictures", &matches::Usage::pictures)
        .def_ro("amortized_bytes", &matches::Usage::amortized_bytes);

    using Own = Owning<matches::Encoder>;
    nb::class_<Own, Encoder>(module, "MatchEncoder")
        .def("__init__", [](Own* self, Index lanes) { new (self) Own(matches::Encoder(lanes), {}); })
        .def("attach", [](Own& encoder, nb::handle log) {
            encoder.log = attach<matches::Log>(encoder, log);
            encoder.usage = pointer_to<matches::Usage, "usage">(log);
            encoder.coded_space = pointer_to<FreeSpace, "coded_chunks">(log);
            encoder.raw_space = pointer_to<FreeSpace, "raw_chunks">(log);
        });
}

void bind_record_encoders(nb::module_& module) {
    nb::class_<rice::Usage>(module, "RiceUsage").def(nb::init<>()).def_rw("keys", &rice::Usage::keys);

    using Rice = Owning<rice::Encoder>;
    nb::class_<Rice, Encoder>(module, "RiceEncoder")
        .def(nb::init<>())
        .def_prop_ro("wanted_key", [](const Rice& encoder) { return encoder.wanted_key(); })
        .def("attach", [](Rice& encoder, nb::handle log) {
            encoder.log = attach<rice::Log>(encoder, log);
            encoder.usage = pointer_to<rice::Usage, "usage">(log);
            encoder.space = pointer_to<FreeSpace, "chunks">(log);
        });

    using Raw = Owning<raw::Encoder>;
    nb::class_<Raw, Encoder>(module, "RawEncoder")
        .def(nb::init<>())
        .def("attach", [](Raw& encoder, nb::handle log) {
            encoder.log = attach<RecordLog>(encoder, log);
            encoder.space = pointer_to<FreeSpace, "chunks">(log);
        });
}

// Copy pieces of memory to the given offsets of `target`.
void gather(nb::handle given_target, nb::handle given_offsets, nb::handle given_addresses,
            nb::handle given_sizes) {
    const Array<Byte> target(given_target);
    const Array<const Index> offsets(given_offsets);
    const Array<const Index> addresses(given_addresses);
    const Array<const Index> sizes(given_sizes);
    expect(offsets.count() >= sizes.count() && addresses.count() == sizes.count(),
           "The pieces do not match.");
    without_gil(target.count(), [&] {
        for (Index piece = 0; piece < sizes.count(); ++piece) {
            if (offsets[piece] < 0 || sizes[piece] < 0 || offsets[piece] + sizes[piece] > target.count()) {
                throw std::out_of_range("A piece lies outside its target.");
            }
            std::copy_n(at_address(addresses[piece]), sizes[piece], target.begin() + offsets[piece]);
        }
    });
}

// It must have an entry for each of `frames`, one in each lane.
LaneIndex lane_index(const Array<const std::uint32_t>& index, std::span<const Index> frames,
                     std::uint32_t mask) {
    const Index width = index.array.length(1);
    expect(std::ssize(frames) == index.array.length(0) && all_below(frames, width),
           "A frame is not in the index.");
    return {index, width, mask};
}

nb::object lane_offsets(nb::handle given_index, nb::handle given_frames, std::uint32_t mask) {
    const Array<const std::uint32_t> entries(given_index);
    const Array<const Index> frames(given_frames);
    const LaneIndex index = lane_index(entries, frames, mask);
    const auto offsets = Array<Index>::empty({frames.count()});
    for (Index lane = 0; lane < frames.count(); ++lane) {
        offsets[lane] = index.offset(lane, frames[lane]);
    }
    return offsets.array.object;
}

bool lanes_are_rising(nb::handle given_index, nb::handle given_counts, std::uint32_t mask) {
    const Array<const std::uint32_t> entries(given_index);
    const Array<const Index> counts(given_counts);
    return lane_index(entries, counts, mask).is_rising(counts);
}

// Add the records at these addresses to an open log, each to its lane. Its index and its chunk have room.
void add_records(nb::handle log, nb::handle given_lanes, nb::handle given_addresses, nb::handle given_sizes) {
    Members members{log, {}};
    const RecordLog records = members.raw_log();
    const Array<Index> counts(member<"counts">(log));
    const Array<const Index> lanes(given_lanes);
    const Array<const Index> addresses(given_addresses);
    const Array<const Index> sizes(given_sizes);
    FreeSpace* space = pointer_to<FreeSpace, "chunks">(log);
    expect(
        lanes.size() == sizes.size() && addresses.size() == sizes.size() && all_below(lanes, records.lanes),
        "The records do not match their lanes.");
    for (Index record = 0; record < sizes.count(); ++record) {
        expect(space->has(sizes[record]) && counts[lanes[record]] + 1 < records.index_width,
               "A log has no room.");
        const Byte* bytes = at_address(addresses[record]);
        records.enter(lanes[record], space->put({bytes, bytes + sizes[record]}), sizes[record], counts);
    }
}

nb::object apply_filter(Index filter, nb::handle given, Index width) {
    const Array<const Byte> frame(given);
    const auto filtered = Array<Byte>::empty({zstd::filtered_size(filter, frame.count())});
    Index size = NONE;
    without_gil(frame.count(), [&] { size = zstd::apply_filter(filter, frame, width, filtered.data()); });
    return size == NONE ? nb::none() : filtered.array.view(0, {size}, filtered.array.dtype()).object;
}

void bind_constants(nb::module_& module) {
    module.attr("TILE_BYTES") = tiles::TILE_BYTES;
    module.attr("BLOCK_SIDE") = tiles::SIDE;
    module.attr("NARROW_BITS") = tiles::NARROW_BITS;
    module.attr("WIDE_BITS") = tiles::WIDE_BITS;
    module.attr("OFFSET_MASK") = tiles::OFFSET_MASK;
    module.attr("BACK_SHIFT") = tiles::BACK_SHIFT;
    module.attr("MAX_BACK") = tiles::MAX_BACK;
    module.attr("MAX_PIXEL") = matches::MAX_PIXEL;
    module.attr("WIDE_COPY") = matches::WIDE;
    module.attr("RICE_GROUP") = rice::GROUP;
    module.attr("RICE_MIN_BYTES") = rice::MIN_BYTES;
    module.attr("GREY") = Index{colours::GREY};
    module.attr("PLANES") = Index{colours::PLANES};
    module.attr("PIXELS") = Index{colours::PIXELS};
    module.attr("FILTER_PLAIN") = zstd::PLAIN;
    module.attr("FILTER_LEFT") = zstd::LEFT;
    module.attr("FILTER_ABOVE") = zstd::ABOVE;
    module.attr("FILTER_RGB") = zstd::RGB;
    module.attr("PLANE_PALETTE") = zstd::PLANE_PALETTE;
    module.attr("PIXEL_PALETTE") = zstd::PIXEL_PALETTE;
    module.attr("EDGES") = zstd::EDGES;
}

}  // namespace

void bind_codecs(nb::module_& module) {
    bind_constants(module);
    bind_views(module);
    nb::class_<FreeSpace>(module, "FreeSpace")
        .def(nb::init<>())
        .def_ro("size", &FreeSpace::size)
        .def_ro("wanted", &FreeSpace::wanted)
        .def("use",
             [](FreeSpace& space, nb::handle chunk) {
                 const Array<Byte> bytes(chunk);
                 space = {address_of(bytes.data()), bytes.count(), 0};
             })
        .def("put", [](FreeSpace& space, nb::handle given) {
            const Array<const Byte> record(given);
            expect(space.has(record.count()), "A chunk has no room.");
            return space.put(record);
        });
    nb::class_<Encoder>(module, "Encoder").def("encode", encode).def_prop_ro("nbytes", &Encoder::nbytes);
    bind_tile_encoder(module);
    bind_match_encoder(module);
    bind_record_encoders(module);

    module.def("address_of",
               [](nb::handle array) { return address_of(PyArray_DATA(AnyArray(nb::borrow(array)).get())); });
    module.def("gather", gather);
    module.def("lane_offsets", lane_offsets);
    module.def("lanes_are_rising", lanes_are_rising);
    module.def("add_records", add_records);
    module.def("colours_fit", colours::fits);
    module.def("filtered_size", zstd::filtered_size);
    module.def("apply_filter", apply_filter);
    module.def("is_filtered", [](Index filter, nb::handle filtered, Index frame_size) {
        return zstd::is_filtered(filter, Array<const Byte>(filtered), frame_size);
    });
    module.def("mark_sources", [](nb::handle links, nb::handle is_kept) {
        matches::mark_sources(Array<const matches::Link, std::uint32_t>(links), Array<bool>(is_kept));
    });
}

}  // namespace replaybank::bindings
