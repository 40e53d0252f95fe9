// The host's share of keeping a copy of the logs on a device.
#include <array>

#include "bindings/logs.h"
#include "device/moves.h"

namespace replaybank::bindings {
namespace {

device::Extent extent_of(const FrameLog& log, std::span<const Index> counts, Index pictures) {
    expect(std::ssize(counts) == log.lanes && all_below(counts, log.index_width),
           "The counts do not match the log.");
    return {counts, pictures};
}

nb::object new_records(const FrameLog& log, nb::handle sent_counts, Index sent_pictures, nb::handle counts,
                       Index pictures, Index index_at, Index index_width, nb::handle lanes_at) {
    const Array<const Index> sent(sent_counts);
    const Array<const Index> now(counts);
    const Array<const Index> lanes(lanes_at);
    return as_array(device::new_records(log, extent_of(log, sent, sent_pictures),
                                        extent_of(log, now, pictures), {index_at, index_width, lanes}));
}

// Each of the given is a move as a tuple, or an array of them. Gives their pieces, and the room for those.
nb::tuple plan_moves(const nb::list& given) {
    std::vector<device::Move> pieces;
    for (const nb::handle each : given) {
        if (PyTuple_Check(each.ptr())) {
            const auto at = [&](Index position) { return nb::cast<Index>(item(each, position)); };
            device::add_pieces(pieces, {at(0), at(1), at(2), at(3)});
            continue;
        }
        for (const device::Move& move : Array<const device::Move, Index>(each)) {
            device::add_pieces(pieces, move);
        }
    }
    Index size = 0;
    for (const device::Move& piece : pieces) {
        size += device::staged_size(piece);
    }
    return nb::make_tuple(as_array(pieces), size);
}

}  // namespace

void bind_device(nb::module_& module) {
    module.def("record_bytes", [](const FrameLog& log, nb::handle counts, Index pictures) {
        return as_array(device::record_bytes(log, extent_of(log, Array<const Index>(counts), pictures)));
    });
    module.def("new_records", new_records);
    module.def("plan_moves", plan_moves);
    module.def("stage_moves", [](nb::handle given_page, nb::handle given_moves, Index at, Index job_at) {
        const Array<const device::Move, Index> moves(given_moves);
        const Array<Byte> page(given_page);
        const std::array<Index, 2> job = {at, moves.count()};
        expect(job_at >= 0 && job_at + Index{sizeof job} <= page.count(), "The job does not fit its page.");
        store(&page[job_at], job);
        bool fits = false;
        without_gil(page.count() - at, [&] { fits = at >= 0 && device::stage(moves, page, at); });
        expect(fits, "The moves do not fit their page.");
    });
}

}  // namespace replaybank::bindings
