// The host's share of keeping a copy of the logs on a device.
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

}  // namespace

void bind_device(nb::module_& module) {
    module.def("record_bytes", [](const FrameLog& log, nb::handle counts, Index pictures) {
        return as_array(device::record_bytes(log, extent_of(log, Array<const Index>(counts), pictures)));
    });
    module.def("new_records", new_records);
    module.def("stage_moves", [](nb::handle given_moves, nb::handle given_page, Index at) {
        const Array<const device::Move, Index> moves(given_moves);
        const Array<Byte> page(given_page);
        bool fits = false;
        without_gil(page.count() - at, [&] { fits = at >= 0 && device::stage(moves, page, at); });
        expect(fits, "The moves do not fit their page.");
    });
}

}  // namespace replaybank::bindings
