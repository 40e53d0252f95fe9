// What is kept uncompressed: columns, small observations, and the rows of a field's file.
#include "bindings/columns.h"
#include "storage/field_rows.h"

namespace replaybank::bindings {
namespace {

nb::object as_bytes(nb::handle given) {
    const AnyArray batch = AnyArray::in_c_order(given);
    const Index rows = batch.length(0);
    const Shape row = Shape().extend(batch.lengths().subspan(1));
    const nb::object byte = checked(reinterpret_cast<PyObject*>(PyArray_DescrFromType(NPY_UINT8)));
    return batch.view(0, {rows, row.count() * batch.type().size}, byte).object;
}

void write_rows(nb::handle given_array, Index first, nb::handle given_values) {
    const AnyArray array(nb::borrow(given_array));
    const Column column = column_of(array);
    const AnyArray values = values_for(array, given_values);
    const Numbers numbers = values.numbers();
    expect(first >= 0 && column.capacity > 0 && values.length(0) <= column.capacity &&
               numbers.count == values.length(0) * column.width,
           "The rows do not match their array.");
    expect(PyArray_ISWRITEABLE(array.get()) && fits_rounded(numbers, column.array.type),
           "The values do not fit their array.");
    without_gil(numbers.count * numbers.type.size, [&] { column.write(first, numbers); });
}

nb::object take_rows(nb::handle given_array, nb::handle given_slots, nb::handle dtype) {
    const AnyArray array(nb::borrow(given_array));
    const Array<const Index> slots(given_slots);
    const Column column = column_of(array);
    if (!all_below(slots, column.capacity)) {
        throw nb::index_error("A slot lies outside its array.");
    }
    const Shape shape = Shape().extend(slots.array.lengths()).extend(array.lengths().subspan(1));
    const AnyArray taken = AnyArray::empty(shape, array.dtype());
    const auto bytes = taken.bytes();
    without_gil(std::ssize(bytes), [&] { column.gather(slots, bytes.data()); });
    if (type_of(dtype) == column.array.type) {
        return taken.object;
    }
    const Numbers narrow = taken.numbers();
    if (!fits(narrow, type_of(dtype))) {
        return taken.cast(dtype).object;
    }
    const AnyArray wide = AnyArray::empty(shape, dtype);
    convert(narrow, wide.numbers());
    return wide.object;
}

nb::list take_columns(const nb::list& columns, nb::handle numbers, nb::handle slots) {
    nb::list taken;
    for (const nb::handle column : columns) {
        const bool is_plain = member<"is_plain">(column).ptr() == Py_True;
        taken.append(is_plain ? take_rows(member<"array">(column), slots, member<"dtype">(column))
                              : call(member<"take">(column), numbers, slots));
    }
    return taken;
}

// An array for each column of places, from the arrays of the observations and of the next ones.
nb::list take_observations(const nb::list& given_sides, nb::handle given_places) {
    const AnyArray obs(given_sides[0]);
    const AnyArray next_obs(given_sides[given_sides.size() - 1]);
    const std::span<const Byte> sides[2] = {obs.bytes(), next_obs.bytes()};
    const Array<const Index> places(given_places);
    const Index capacity = obs.length(0);
    const Index items = places.array.length(0);
    const Index columns = places.array.length(1);
    expect(capacity > 0 && sides[0].size() == sides[1].size(), "The sides differ in size.");
    const Index size = std::ssize(sides[0]) / capacity;
    const Slots slot(capacity, places.count() > 0 ? places[0] >> 1 : 0);
    const auto found = aligned_arrays(columns, Shape{items}.extend(obs.lengths().subspan(1)), obs.dtype());
    for (Index column = 0; column < columns; ++column) {
        Byte* out = found[column].bytes().data();
        without_gil(items * size, [&] {
            for (Index item = 0; item < items; ++item) {
                const Index place = places[item * columns + column];
                if (place < 0) {
                    clear_bytes(out + item * size, size);
                } else {
                    copy_row(out + item * size, sides[place & 1].data() + slot(place >> 1) * size, size);
                }
            }
        });
    }
    return as_list(found);
}

// Whether each observation is its environment's latest. With `next_obs`, those then become the latest.
nb::object compare_latest(nb::handle given_latest, nb::handle given_envs, nb::handle given_obs,
                          nb::handle given_next) {
    const Array<Byte> latest(given_latest);
    const Array<const Index> envs(given_envs);
    const AnyArray obs = AnyArray::in_c_order(given_obs);
    const bool keeps_next = !given_next.is_none();
    const AnyArray next_obs = keeps_next ? AnyArray::in_c_order(given_next) : obs;
    const Index size = latest.array.length(1);
    const auto before = obs.bytes();
    const auto after = next_obs.bytes();
    expect(all_below(envs, latest.array.length(0)) && std::ssize(before) == envs.count() * size &&
               after.size() == before.size(),
           "The observations do not match their environments.");
    const auto follows = Array<bool>::empty({envs.count()});
    without_gil(std::ssize(before), [&] {
        for (Index item = 0; item < envs.count(); ++item) {
            Byte* last = latest.data() + envs[item] * size;
            follows[item] = same_bytes(last, before.data() + item * size, size);
            if (keeps_next) {
                copy_bytes(last, after.data() + item * size, size);
            }
        }
    });
    return follows.array.object;
}

// Adds to a `PlainStore`'s arrays.
class PlainWriter {
public:
    explicit PlainWriter(const nb::list& arrays, Index n_envs) : arrays_(arrays), n_envs_(n_envs) {}

    nb::object prepare(Index first, nb::handle envs, nb::handle sides, nb::handle newest) {
        const auto count = static_cast<Index>(nb::len(envs));
        if (arrays_.size() < 2) {
            return Array<bool>::zeros({count}).array.object;
        }
        if (end_ != first) {
            load_latest(first, Array<const Index>(newest));
        }
        end_ = NONE;
        const nb::object follows = compare_latest(latest_, envs, item(sides, 0), item(sides, 1));
        end_ = first + count;
        return follows;
    }

    void skip(Index first, Index count) { end_ = end_ == first ? first + count : NONE; }

    void commit(Index first, nb::handle sides) const {
        for (Index side = 0; side < static_cast<Index>(arrays_.size()); ++side) {
            write_rows(item(arrays_, side), first, item(sides, side));
        }
    }

    Index nbytes() const { return latest_.is_valid() ? std::ssize(AnyArray(latest_).bytes()) : 0; }

private:
    // A transition that is gone leaves zeros.
    void load_latest(Index first, std::span<const Index> newest) {
        const AnyArray next_obs(arrays_[1]);
        const Index capacity = next_obs.length(0);
        expect(capacity > 0 && std::ssize(newest) >= n_envs_, "The environments do not match their store.");
        const Index size = std::ssize(next_obs.bytes()) / capacity;
        const auto latest = Array<Byte>::zeros({n_envs_, size});
        for (Index env = 0; env < n_envs_; ++env) {
            if (newest[env] >= std::max<Index>(first - capacity, 0)) {
                copy_bytes(latest.data() + env * size,
                           next_obs.bytes().data() + newest[env] % capacity * size, size);
            }
        }
        latest_ = latest.array.object;
    }

    nb::tuple arrays_;
    Index n_envs_;
    nb::object latest_;  // each environment's last observation
    Index end_ = NONE;   // the count for which that is right
};

nb::object pack_field_rows(nb::handle given_values, nb::handle given_numbers, Index session, Index salt) {
    const Array<const Byte> values(given_values);
    const Array<const Index> numbers(given_numbers);
    const Index size = values.array.length(1);
    expect(values.array.length(0) == numbers.count(), "The values do not match their numbers.");
    const auto rows = Array<Byte>::empty({numbers.count(), field_rows::HEADER + size});
    without_gil(rows.count(), [&] {
        for (Index row = 0; row < numbers.count(); ++row) {
            Byte* target = &rows[row * (field_rows::HEADER + size)];
            field_rows::pack(values.subspan(row * size, size), numbers[row], {session, salt}, target);
        }
    });
    return rows.array.object;
}

// Gives the values, and each row's state unless all are sound. `copies` says which file has a slot's row.
nb::tuple unpack_field_rows(const nb::list& given_files, nb::handle given_copies, nb::handle given_numbers,
                            Index size, Index session, Index salt) {
    const Array<const Byte> files[2] = {Array<const Byte>(given_files[0]), Array<const Byte>(given_files[1])};
    const Array<const Byte> copies(given_copies);
    const Array<const Index> numbers(given_numbers);
    const Index slots = files[0].count() / (field_rows::HEADER + size);
    expect((slots > 0 || numbers.count() == 0) &&
               (copies.count() == 0 || (copies.count() >= slots && files[1].count() >= files[0].count())),
           "A field's files do not match its slots.");
    const auto values = Array<Byte>::empty({numbers.count(), size});
    const auto states = Array<Byte>::empty({numbers.count()});
    bool are_sound = true;
    without_gil([&] {  // It may have to wait for the disk.
        for (Index row = 0; row < numbers.count(); ++row) {
            const Index slot = modulo(numbers[row], slots);
            const auto& file = files[copies.count() > 0 && copies[slot] != 0 ? 1 : 0];
            const Byte* source = &file[slot * (field_rows::HEADER + size)];
            states[row] =
                field_rows::unpack(source, numbers[row], {session, salt}, values.subspan(row * size, size));
            are_sound = are_sound && states[row] == field_rows::SOUND;
        }
    });
    return nb::make_tuple(values.array.object, are_sound ? nb::none() : states.array.object);
}

}  // namespace

void bind_rows(nb::module_& module) {
    module.def("as_bytes", as_bytes);
    module.def("in_c_order", [](nb::handle batch) { return AnyArray::in_c_order(batch).object; });
    module.def("fits", [](nb::handle values, nb::handle dtype) {
        return fits(AnyArray::in_c_order(values).numbers(), type_of(dtype));
    });
    module.def("write_rows", write_rows);
    module.def("take_rows", take_rows);
    module.def("take_columns", take_columns);
    module.def("take_observations", take_observations);
    module.def("compare_latest", compare_latest, nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
    nb::class_<PlainWriter>(module, "PlainWriter")
        .def(nb::init<const nb::list&, Index>())
        .def("prepare", &PlainWriter::prepare)
        .def("skip", &PlainWriter::skip)
        .def("commit", &PlainWriter::commit)
        .def_prop_ro("nbytes", &PlainWriter::nbytes);
    module.def("pack_field_rows", pack_field_rows);
    module.def("unpack_field_rows", unpack_field_rows);
    module.attr("ROW_HEADER") = field_rows::HEADER;
    module.attr("ROW_SOUND") = Index{field_rows::SOUND};
    module.attr("ROW_BROKEN") = Index{field_rows::BROKEN};
    module.attr("ROW_OTHER") = Index{field_rows::OTHER};
}

}  // namespace replaybank::bindings
