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

// Each of the given is a move as a tuple, or an array of them.
std::vector<device::Move> pieces_of(const nb::list& given) {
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
    return pieces;
}

Index staged_size(std::span<const device::Move> pieces) {
    Index size = 0;
    for (const device::Move& piece : pieces) {
        size += device::staged_size(piece);
    }
    return size;
}

// Where everything lies in a page, which is filled once its size is known. A part is the named tuple of an
// offset, a shape and a dtype.
class PageLayout {
public:
    explicit PageLayout(nb::handle new_part) : new_part_(nb::borrow(new_part)) {}

    Index size() const { return std::max(size_, ALIGNMENT); }

    Index reserve(Index bytes) { return std::exchange(size_, size_ + round_up(bytes, ALIGNMENT)); }

    // The array is read only by `fill`.
    nb::object add(nb::handle given, nb::handle dtype) {
        AnyArray array(nb::borrow(given));
        const nb::handle kept_as = dtype.is_none() ? array.dtype() : dtype;
        const NumberType type = type_of(kept_as);
        const Index at = reserve(Shape().extend(array.lengths()).count() * type.size);
        const nb::object part = call(new_part_, nb::int_(at), member<"shape">(given), kept_as);
        arrays_.push_back({std::move(array), at, type});
        return part;
    }

    nb::list add_all(const nb::list& arrays) {
        nb::list parts;
        for (const nb::handle array : arrays) {
            parts.append(add(array, nb::none()));
        }
        return parts;
    }

    // The pieces of some moves, and then a move from each of some parts to its address. Gives whether there
    // are any.
    bool add_moves(nb::handle given_pieces, const nb::list& parts, const nb::list& addresses, Index job_at) {
        expect(parts.size() == addresses.size() && job_at >= 0 && job_at + Index{sizeof(Job)} <= size_,
               "The moves do not match their page.");
        const Array<const device::Move, Index> pieces(given_pieces);
        pieces_.assign(pieces.begin(), pieces.end());
        for (Index number = 0; number < static_cast<Index>(parts.size()); ++number) {
            const nb::handle part = item(parts, number);
            const Index bytes = Shape::of_tuple(item(part, 1)).count() * type_of(item(part, 2)).size;
            device::add_pieces(pieces_, {~nb::cast<Index>(item(part, 0)),
                                         nb::cast<Index>(item(addresses, number)), bytes, 0});
        }
        job_at_ = job_at;
        moves_at_ = reserve(staged_size(pieces_));
        return !pieces_.empty();
    }

    void fill(nb::handle given_page) const {
        const Array<Byte> page(given_page);
        expect(page.count() >= size_, "The page is too small.");
        for (const Placed& each : arrays_) {
            const AnyArray ordered = AnyArray::in_c_order(each.array.object);
            const Numbers from = ordered.numbers();
            expect(from.type == each.type || (from.type.is_convertible() && each.type.is_convertible()),
                   "An array does not fit its part.");
            without_gil(from.count * from.type.size,
                        [&] { convert(from, {page.data() + each.at, each.type, from.count}); });
        }
        if (!pieces_.empty()) {
            store(&page[job_at_], Job{moves_at_, std::ssize(pieces_)});
            bool fits = false;
            without_gil(size_ - moves_at_, [&] { fits = device::stage(pieces_, page, moves_at_); });
            expect(fits, "The moves do not fit their page.");
        }
    }

private:
    // Floats may go straight into a matrix product, whose rounding can depend on their alignment.
    static constexpr Index ALIGNMENT = 256;

    struct Placed {
        AnyArray array;
        Index at;
        NumberType type;
    };

    // As the device's kernel has it.
    struct Job {
        Index moves_at;
        Index count;
    };

    nb::object new_part_;
    Index size_ = 0;
    std::vector<Placed> arrays_;
    std::vector<device::Move> pieces_;
    Index moves_at_ = 0;
    Index job_at_ = 0;
};

}  // namespace

void bind_device(nb::module_& module) {
    module.def("record_bytes", [](const FrameLog& log, nb::handle counts, Index pictures) {
        return as_array(device::record_bytes(log, extent_of(log, Array<const Index>(counts), pictures)));
    });
    module.def("new_records", new_records);
    module.def("pieces_of", [](const nb::list& moves) { return as_array(pieces_of(moves)); });
    module.def("staged_size",
               [](nb::handle pieces) { return staged_size(Array<const device::Move, Index>(pieces)); });
    nb::class_<PageLayout>(module, "PageLayout")
        .def(nb::init<nb::handle>())
        .def_prop_ro("size", &PageLayout::size)
        .def("reserve", &PageLayout::reserve)
        .def("add", [](PageLayout& page, nb::handle array) { return page.add(array, nb::none()); })
        .def("add_as", &PageLayout::add)
        .def("add_all", &PageLayout::add_all)
        .def("add_moves", &PageLayout::add_moves)
        .def("fill", &PageLayout::fill);
}

}  // namespace replaybank::bindings
