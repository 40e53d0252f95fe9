// Compressed observations on their way in and out.
#include <nanobind/stl/optional.h>

#include <numeric>

#include "bindings/logs.h"
#include "storage/locator.h"
#include "storage/reader.h"
#include "storage/runs.h"
#include "storage/segment_writer.h"

namespace replaybank::bindings {
namespace {

using Writer = Owning<SegmentWriter>;
using OwningReader = Owning<Reader>;
using Unfinished = Owning<Decoding>;

// The frames of one call of `append` that are not in their logs yet.
struct Waiting {
    explicit Waiting(Index frame_size) : frame_size(frame_size) {}
    Waiting(Waiting&&) = default;  // and so no copy, which nanobind would try to make

    std::vector<TrackFrames> tracks;
    Index frame_size;
    nb::object kept;

    bool is_done() const {
        return std::all_of(tracks.begin(), tracks.end(), [](const TrackFrames& track) {
            return !track.is_full && track.waiting().empty();
        });
    }

    bool is_full() const {
        return std::any_of(tracks.begin(), tracks.end(),
                           [](const TrackFrames& track) { return track.is_full; });
    }

    nb::object lanes(Index track) const {
        const auto frames = tracks.at(track).waiting();
        const auto result = Array<Index>::empty({std::ssize(frames)});
        std::transform(frames.begin(), frames.end(), result.begin(),
                       [](NewFrame frame) { return frame.lane; });
        return result.array.object;
    }

    nb::object take_frames(Index track) {
        const auto frames = tracks.at(track).waiting();
        const auto result = Array<Byte>::empty({std::ssize(frames), frame_size});
        for (Index number = 0; number < std::ssize(frames); ++number) {
            copy_bytes(&result[number * frame_size], frames[number].pixels, frame_size);
        }
        tracks[track].done += std::ssize(frames);
        return result.array.object;
    }
};

// Whether each observation's bytes lie as its stack's do, as in a sliding window over single frames.
bool lies_in_stacks(const AnyArray& array, const Layout& layout) {
    const auto lengths = array.lengths();
    int axis = static_cast<int>(lengths.size()) - 1;
    Index stride = array.type().size;
    if (layout.scale) {
        return false;
    }
    if (layout.is_woven()) {
        if (layout.unit != stride || PyArray_STRIDE(array.get(), axis) != layout.frame_size ||
            lengths[axis] != layout.depth) {
            return false;
        }
        --axis;
    }
    for (; axis > 0; --axis) {
        if (lengths[axis] > 1 && PyArray_STRIDE(array.get(), axis) != stride) {
            return false;
        }
        stride *= lengths[axis];
    }
    return true;
}

nb::object append(Writer& writer, nb::handle given_envs, nb::handle given_sides, LatestStacks& latest,
                  nb::handle given_follows, nb::handle given_ends, Index row) {
    const Layout& layout = writer.layout();
    const Array<const Index> envs(given_envs);
    const Array<bool> follows(given_follows);
    const Array<std::uint16_t> ends(given_ends);
    const Index sides = static_cast<Index>(nb::len(given_sides));
    const Index width = ends.array.length(1);
    expect(sides >= 1 && sides <= 2 && width >= sides && width <= sides + 2,
           "A transition has one side or two.");
    expect(all_below(envs, writer.envs()) && latest.envs() == writer.envs() &&
               latest.stack_size() == layout.stack_size() && follows.size() == envs.size() && row >= 0 &&
               row + envs.count() <= ends.array.length(0),
           "The observations do not match their segment.");
    nb::object arrays[2] = {nb::none(), nb::none()};
    Side found[2] = {};
    for (Index side = 0; side < sides; ++side) {
        const nb::handle given = item(given_sides, side);
        AnyArray array =
            PyArray_Check(given.ptr()) ? AnyArray(nb::borrow(given)) : AnyArray::in_c_order(given);
        const Index size = Shape().extend(array.lengths()).count() * array.type().size;
        expect(array.length(0) == envs.count() && size == envs.count() * layout.observation_size(),
               "A side has the wrong size.");
        const bool is_split = lies_in_stacks(array, layout);
        if (!is_split) {
            array = AnyArray::in_c_order(array.object);
        }
        arrays[side] = array.object;
        found[side] = {static_cast<const Byte*>(PyArray_DATA(array.get())),
                       is_split ? PyArray_STRIDE(array.get(), 0) : layout.observation_size(),
                       is_split || layout.is_verbatim()};
    }
    const NewObservations observations{envs,    std::span(found).first(sides), latest,
                                       follows, ends.subspan(row * width),     width};
    Waiting waiting(layout.frame_size);
    without_gil([&] { waiting.tracks = writer.append(observations); });
    if (waiting.is_done()) {
        return nb::none();
    }
    waiting.kept = nb::make_tuple(arrays[0], arrays[1]);
    return nb::cast(std::move(waiting));
}

void bind_writer(nb::module_& module) {
    nb::class_<Waiting>(module, "WaitingFrames")
        .def_prop_ro("is_done", &Waiting::is_done)
        .def_prop_ro("is_full", &Waiting::is_full)
        .def("lanes", &Waiting::lanes)
        .def("take_frames", &Waiting::take_frames);
    nb::class_<Writer>(module, "SegmentWriter")
        .def("__init__",
             [](Writer* self, const Layout& layout) { new (self) Writer{SegmentWriter(layout), nb::list()}; })
        .def(
            "add_track",
            [](Writer& writer, Index number, Index lanes, nb::handle encoder) {
                nb::borrow<nb::list>(writer.kept).append(encoder);
                writer.add_track(number, lanes, encoder.is_none() ? nullptr : nb::cast<Encoder*>(encoder));
            },
            nb::arg(), nb::arg(), nb::arg().none())
        .def("append", append)
        .def("resume",
             [](Writer& writer, Waiting& waiting) { without_gil([&] { writer.resume(waiting.tracks); }); });
    module.def("needed_frames",
               [](nb::handle given_lanes, Index depth, nb::handle given_ends, Index held) -> nb::object {
                   const Array<const Index> lanes(given_lanes);
                   const Array<Index> ends(given_ends);
                   expect(ends.array.length(0) == lanes.count() && ends.array.length(1) > 0 &&
                              all_below(lanes, 1 << 16),
                          "The ends do not match their lanes.");
                   const auto needed = needed_frames(lanes, depth, ends, held, MAX_LANE_FRAMES);
                   if (!needed) {
                       return nb::none();
                   }
                   return nb::make_tuple(as_array(needed->lanes), as_array(needed->frames));
               });
    module.attr("MAX_LANE_FRAMES") = MAX_LANE_FRAMES;
}

void make_locator(Owning<Locator>* self, const nb::list& given, Index sides) {
    std::vector<SegmentRows> segments;
    nb::list kept;
    Index logs = 0;
    for (const nb::handle segment : given) {
        const Array<const std::uint16_t> ends(member<"ends">(segment), Access::borrow);
        const nb::object views = member<"views">(segment);
        const Index lanes = log_of(views[0]).lanes;
        segments.push_back({whole_member<"first">(segment), ends, ends.array.length(1), logs, lanes});
        kept.append(ends.array.object);
        logs += static_cast<Index>(nb::len(views));
    }
    expect(!segments.empty(), "There are no segments.");
    new (self) Owning<Locator>{Locator(std::move(segments), sides), kept};
}

// Gives the runs, and the order to decode them in: None for the order given.
nb::tuple locate(const Owning<Locator>& locator, nb::handle given, nb::handle order, Index count) {
    const Array<const Index> places(given);
    expect(places.array.lengths().size() == 2, "The places need a row for each item.");
    const auto runs = Array<Run, Index>::empty({places.array.length(0), places.array.length(1), 3});
    if (!locator.locate(places, count, runs)) {
        throw nb::index_error("The store does not hold an observation that was asked for.");
    }
    if (order.ptr() != Py_False) {
        return nb::make_tuple(runs.array.object, order.ptr() == Py_True ? nb::none() : nb::borrow(order));
    }
    const auto by_age = Array<Index>::empty({places.array.length(0)});
    locator.sort_roughly(places, count, by_age);
    return nb::make_tuple(runs.array.object, by_age.array.object);
}

void make_reader(OwningReader* self, const nb::list& views, const nb::list& layouts, Index bytes_per_thread,
                 nb::handle unpack) {
    expect(views.size() == layouts.size() && bytes_per_thread > 0, "Each log needs a layout, or None.");
    Reader reader(bytes_per_thread);
    for (std::size_t log = 0; log < views.size(); ++log) {
        const nb::object layout = layouts[log];
        reader.add_log(log_of(views[log]), layout.is_none() ? nullptr : nb::cast<const Layout*>(layout));
    }
    new (self) OwningReader{std::move(reader), nb::make_tuple(unpack, nb::tuple(views))};
}

Array<const Index> order_or_all(nb::handle order, Index items) {
    if (order.is_none()) {
        const auto all = Array<Index>::empty({items});
        std::iota(all.begin(), all.end(), 0);
        return Array<const Index>(all.array.object);
    }
    Array<const Index> given(order);
    expect(given.count() == items && all_below(given, items), "The order does not match the items.");
    return given;
}

// `into` is an array, the offset of the first side in it, and the distance to the second.
std::vector<AnyArray> outputs(nb::handle into, Index sides, const Shape& shape, nb::handle dtype) {
    if (into.is_none()) {
        return aligned_arrays(sides, shape, dtype);
    }
    const AnyArray memory(into[0]);
    std::vector<AnyArray> arrays;
    arrays.reserve(sides);
    for (Index side = 0; side < sides; ++side) {
        arrays.push_back(
            memory.view(nb::cast<Index>(into[1]) + side * nb::cast<Index>(into[2]), shape, dtype));
    }
    return arrays;
}

nb::list read(nb::pointer_and_handle<OwningReader> reader, nb::handle item_shape, nb::handle dtype,
              nb::handle given_runs, nb::handle given_order, Index threads, nb::handle into) {
    const Array<const Run, Index> runs(given_runs);
    const Index items = runs.array.length(0);
    const Index sides = runs.array.length(1);
    const Array<const Index> order = order_or_all(given_order, items);
    const Shape each = Shape::of_tuple(item_shape);
    const Index size = each.count() * type_of(dtype).size;
    expect(sides > 0 && runs.count() == items * sides && reader.p->holds(runs, size),
           "A run is not in its log.");

    const auto arrays = outputs(into, sides, Shape{items}.extend(each.lengths()), dtype);
    const nb::list result = as_list(arrays);
    Byte* out = arrays.front().writable_bytes().data();
    const Index stride = sides > 1 ? arrays[1].bytes().data() - out : 0;
    Decoding decoding(*reader.p, {{}, 0, runs, sides, order, out, size, stride}, threads);
    without_gil([&] { decoding.decode(); });
    if (decoding.packed.groups() > 0) {
        const nb::object kept = nb::make_tuple(reader.h, runs.array.object, order.array.object, result);
        const nb::object unfinished = nb::cast(Unfinished{std::move(decoding), kept});
        call(reader.p->kept[0], unfinished);
        auto& unpacked = nb::cast<Unfinished&>(unfinished);
        without_gil([&] { unpacked.finish(); });
    } else if (decoding.is_unfinished()) {
        without_gil([&] { decoding.finish(); });
    }
    return result;
}

void bind_reader(nb::module_& module) {
    nb::class_<Owning<Locator>>(module, "Locator").def("__init__", make_locator).def("locate", locate);
    nb::class_<OwningReader>(module, "Reader")
        .def("__init__", make_reader)
        .def("read", read, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(),
             nb::arg("into") = nb::none());
    nb::class_<Unfinished>(module, "PackedFrames")
        .def_prop_ro("groups", [](const Unfinished& self) { return self.packed.groups(); })
        .def_prop_ro("threads", [](const Unfinished& self) { return self.threads(); })
        .def("filtered_size",
             [](const Unfinished& self, Index group) { return self.packed.filtered_size(group); })
        .def("packed",
             [](const Unfinished& self, Index group) {
                 const auto packed = Array<Byte>::empty({self.packed.packed_size(group)});
                 self.packed.gather(group, packed.data());
                 return packed.array.object;
             })
        .def("finish_group", [](const Unfinished& self, Index group, nb::handle given) {
            const Array<const Byte> filtered(given);
            expect(filtered.count() == self.packed.filtered_size(group), "A group has the wrong size.");
            without_gil([&] { self.packed.finish_group(group, filtered.data()); });
        });
}

void set_latest(LatestStacks& latest, const Layout& layout, nb::handle given) {
    const AnyArray observations = AnyArray::in_c_order(given);
    const auto from = observations.bytes();
    expect(std::ssize(from) == latest.envs() * layout.observation_size() &&
               latest.stack_size() == layout.stack_size(),
           "The observations have the wrong size.");
    const Scratch<Byte> stack(2 * layout.stack_size());
    without_gil(std::ssize(from), [&] {
        for (Index env = 0; env < latest.envs(); ++env) {
            layout.split(&from[env * layout.observation_size()], stack.data(),
                         stack.data() + layout.stack_size());
            latest.advance(env, stack.data(), layout.depth);
        }
    });
}

void bind_layout(nb::module_& module) {
    const nb::exception<Misfit> misfit(module, "Misfit");
    nb::class_<Scale>(module, "Scale")
        .def(nb::init<double, double, double, Index>())
        .def("narrow",
             [](const Scale& scale, nb::handle given) {
                 const AnyArray floats = AnyArray::in_c_order(given);
                 const auto bytes = Array<Byte>::empty({std::ssize(floats.bytes()) / scale.float_size});
                 narrow(scale, floats.bytes().data(), bytes.count(), bytes.data());
                 return bytes.array.object;
             })
        .def("widen", [](const Scale& scale, nb::handle given) {
            const Array<const Byte> bytes(given);
            const auto floats = Array<Byte>::empty({bytes.count() * scale.float_size});
            widen(scale, bytes.data(), bytes.count(), floats.data());
            return floats.array.object;
        });
    nb::class_<Layout>(module, "Layout")
        .def(nb::init<Index, Index, Index, std::optional<Scale>>(), nb::arg(), nb::arg(), nb::arg(),
             nb::arg().none());
    nb::class_<LatestStacks>(module, "LatestStacks")
        .def(nb::init<Index, Index, Index>())
        .def("set", set_latest)
        .def_prop_ro("nbytes", &LatestStacks::nbytes);
    module.def("slides", [](nb::handle given_before, nb::handle given_after, Index span, Index shift) {
        const Array<const Byte> before(given_before);
        const Array<const Byte> after(given_after);
        expect(before.size() == after.size() && shift > 0 && shift <= span && before.count() % span == 0,
               "The observations do not divide into these spans.");
        return slides(before, after.data(), span, shift);
    });
}

}  // namespace

void bind_frames(nb::module_& module) {
    bind_layout(module);
    bind_writer(module);
    bind_reader(module);
}

}  // namespace replaybank::bindings
