#include "bindings/columns.h"

#include "storage/field_rows.h"

namespace replaybank::bindings {
namespace {

// Each packing's name, and the type of its arrays.
constexpr std::pair<const char*, int> PACKED_AS[PACKINGS] = {
    {"plain", NPY_NOTYPE}, {"bits", NPY_UINT8},      {"uint8", NPY_UINT8},     {"int8", NPY_INT8},
    {"int16", NPY_INT16},  {"uint16", NPY_UINT16},   {"bfloat16", NPY_UINT16}, {"float16", NPY_HALF},
    {"int32", NPY_INT32},  {"float32", NPY_FLOAT32},
};

Column::Memory memory_of(const AnyArray& array) {
    return {array.writable_bytes().data(), std::make_shared<nb::object>(array.object)};
}

nb::object array_of(const Column::Block& block) {
    return block.memory.owner ? *static_cast<const nb::object*>(block.memory.owner.get()) : nb::none();
}

Index packer_number(const Column& column, Index packing) {
    const auto packers = column.packers();
    const auto is_it = [&](const Packer& each) { return static_cast<Index>(each.packing) == packing; };
    const auto found = std::find_if(packers.begin(), packers.end(), is_it);
    expect(found != packers.end(), "The column has no such packing.");
    return found - packers.begin();
}

// Calls `work(rows, values)`.
template <class Work>
void with_rows(const Blocks& column, nb::handle given_slots, nb::handle given_values, const Work& work) {
    const Array<const Index> slots(given_slots);
    const nb::object values = column.values_of(given_values, slots.count());
    expect(all_below(slots, column.capacity()) && !values.is_none(), "The values do not fit their column.");
    work(Rows{0, slots.count(), slots.data()}, AnyArray(values).bytes());
}

void make_room(Blocks& column, nb::handle slots, nb::handle given) {
    with_rows(column, slots, given, [&](const Rows& rows, std::span<const Byte> values) {
        bool has_room = false;
        without_gil(std::ssize(values), [&] { has_room = column.has_room(rows, values.data()); });
        if (!has_room) {
            column.make_room(rows, values.data());
        }
    });
}

// After `make_room` for the same values.
void put(Blocks& column, nb::handle slots, nb::handle given) {
    with_rows(column, slots, given, [&](const Rows& rows, std::span<const Byte> values) {
        for (const Index slot : std::span(rows.slots, rows.count)) {
            const Index number = slot / column.block_rows();
            expect(number < std::ssize(column.blocks()) && column.blocks()[number].memory.owner,
                   "The column has no room for these rows.");
        }
        without_gil(std::ssize(values), [&] { column.write(rows, values.data()); });
    });
}

void set_block(Blocks& column, Index number, Index packing, nb::handle given, Index used) {
    const AnyArray array(nb::borrow(given));
    const Index packer = packer_number(column, packing);
    expect(number >= 0 && number < divide_up(column.capacity(), column.block_rows()) && used >= 0 &&
               used <= column.rows_of(number) && array.is_plain() &&
               std::ssize(array.bytes()) == column.rows_of(number) * column.packers()[packer].row_size,
           "A block does not match its column.");
    column.set_block(number, {memory_of(array), packer, used});
}

nb::list take_columns(const nb::list& columns, nb::handle numbers, nb::handle slots) {
    nb::list taken;
    for (const nb::handle column : columns) {
        const bool is_plain = member<"is_plain">(column).ptr() == Py_True;
        taken.append(is_plain ? nb::cast<const Blocks&>(member<"blocks">(column)).take_rows(slots)
                              : call(member<"take">(column), numbers, slots));
    }
    return taken;
}

// A field's files use the packings of a column that holds nothing.

Index narrowest(const Blocks& column, nb::handle given) {
    const auto rows = static_cast<Index>(nb::len(given));
    const AnyArray values(column.values_of(given, rows));
    const auto bytes = values.bytes();
    const Packer* packer = column.packers().data();
    without_gil(std::ssize(bytes), [&] {
        while (!packer->fits(bytes.data(), rows, column.width())) {
            ++packer;
        }
    });
    return static_cast<Index>(packer->packing);
}

nb::object pack_field_rows(const Blocks& column, Index packing, nb::handle given_values,
                           nb::handle given_numbers, Index session, Index salt) {
    const Array<const Index> numbers(given_numbers);
    const AnyArray values(column.values_of(given_values, numbers.count()));
    const Byte* from = values.bytes().data();
    const Packer& packer = column.packers()[packer_number(column, packing)];
    const Index size = field_rows::HEADER + packer.row_size;
    const auto rows = Array<Byte>::empty({numbers.count(), size});
    without_gil(rows.count(), [&] {
        for (Index row = 0; row < numbers.count(); ++row) {
            packer.pack(from + row * column.row_size(), 1, column.width(),
                        &rows[row * size + field_rows::HEADER]);
            field_rows::sign(rows.subspan(row * size, size), numbers[row], {session, salt});
        }
    });
    return rows.array.object;
}

// Gives the values, and each row's state unless all are sound. A slot's entry in `copies` is the number of
// the file that has its row: twice its packing, plus 1 for a spare file. No entries stand for zeros.
nb::tuple unpack_field_rows(const Blocks& column, const nb::dict& given_files, nb::handle given_copies,
                            nb::handle given_numbers, Index slots, Index session, Index salt) {
    std::vector<Array<const Byte>> kept;
    std::pair<const Byte*, const Packer*> files[256] = {};
    for (const auto [key, value] : given_files) {
        const auto number = nb::cast<Byte>(key);
        const Packer& packer = column.packers()[packer_number(column, number / 2)];
        expect(kept.emplace_back(value).count() >= slots * (field_rows::HEADER + packer.row_size),
               "A field's file is too short.");
        files[number] = {kept.back().data(), &packer};
    }
    const Array<const Byte> copies(given_copies);
    const Array<const Index> numbers(given_numbers);
    expect(slots > 0 && (copies.count() == 0 || copies.count() >= slots), "A field has other slots.");
    const auto values = Array<Byte>::empty({numbers.count(), column.row_size()});
    const auto states = Array<Byte>::empty({numbers.count()});
    const Scratch<Byte> scratch(column.row_size());
    bool are_sound = true;
    without_gil([&] {  // It may have to wait for the disk.
        for (Index row = 0; row < numbers.count(); ++row) {
            const Index slot = modulo(numbers[row], slots);
            const auto [file, packer] = files[copies.count() > 0 ? copies[slot] : 0];
            states[row] = field_rows::BROKEN;
            if (file != nullptr) {
                Byte* out = &values[row * column.row_size()];
                Byte* packed = packer->packing == Packing::plain ? out : scratch.data();
                const Byte* source = file + slot * (field_rows::HEADER + packer->row_size);
                states[row] = field_rows::read(source, numbers[row], {session, salt},
                                               {packed, packed + packer->row_size});
                if (packed != out) {
                    packer->unpack(packed, 1, column.width(), out);
                }
            }
            are_sound = are_sound && states[row] == field_rows::SOUND;
        }
    });
    return nb::make_tuple(values.array.object, are_sound ? nb::none() : states.array.object);
}

}  // namespace

Blocks::Blocks(Index capacity, const nb::tuple& shape, nb::handle dtype, Index shift, Index packings)
    : Column(capacity, type_of(dtype), Shape::of_tuple(shape).count(), shift, packings),
      dtype_(nb::borrow(dtype)),
      shape_(Shape::of_tuple(shape)) {
    expect(capacity > 0 && shift >= 0 && shift < 48, "A column has no slots.");
}

nb::object Blocks::values_of(nb::handle given, Index rows) const {
    const AnyArray values = AnyArray::in_c_order(given);
    if (!values.is_plain()) {
        return values_of(values.cast(dtype_).object, rows);
    }
    const Numbers numbers = values.numbers();
    expect(numbers.count == rows * width(), "The values do not match their column.");
    if (numbers.type == type()) {
        return values.object;
    }
    if (!fits(numbers, type())) {
        return nb::none();
    }
    const AnyArray converted = AnyArray::empty({numbers.count}, dtype_);
    convert(numbers, converted.numbers());
    return converted.object;
}

nb::object Blocks::take_rows(nb::handle given_slots) const {
    const Array<const Index> slots(given_slots);
    if (!all_below(slots, capacity())) {
        throw nb::index_error("A slot lies outside its column.");
    }
    const AnyArray taken =
        AnyArray::empty(Shape().extend(slots.array.lengths()).extend(shape_.lengths()), dtype_);
    const auto bytes = taken.bytes();
    without_gil(std::ssize(bytes), [&] { take(slots, bytes.data()); });
    return taken.object;
}

nb::object Blocks::empty_block(const Packer& packer, Index rows) const {
    const int own = reinterpret_cast<PyArray_Descr*>(dtype_.ptr())->type_num;
    const int number =
        packer.packing == Packing::plain ? own : PACKED_AS[static_cast<int>(packer.packing)].second;
    const bool is_bits = packer.packing == Packing::bits;
    return new_typed_array(is_bits ? Shape{rows, packer.row_size} : Shape{rows}.extend(shape_.lengths()),
                           number, true)
        .object;
}

Column::Memory Blocks::allocate(const Packer& packer, Index rows) const {
    return memory_of(AnyArray(empty_block(packer, rows)));
}

void bind_columns(nb::module_& module) {
    nb::class_<Blocks>(module, "Blocks")
        .def(nb::init<Index, const nb::tuple&, nb::handle, Index, Index>())
        .def("take", &Blocks::take_rows)
        .def("make_room", make_room)
        .def("put", put)
        .def("grow", [](Blocks& column, Index capacity) { column.grow(capacity); })
        .def("set_block", set_block)
        .def("narrowest", narrowest)
        .def("empty_block",
             [](const Blocks& column, Index packing, Index rows) {
                 return column.empty_block(column.packers()[packer_number(column, packing)], rows);
             })
        .def("blocks",
             [](const Blocks& column) {
                 nb::list found;
                 for (const Column::Block& block : column.blocks()) {
                     const auto packing = static_cast<Index>(column.packers()[block.packer].packing);
                     found.append(nb::make_tuple(packing, array_of(block)));
                 }
                 return found;
             })
        .def("row_sizes",
             [](const Blocks& column) {
                 const nb::dict sizes;
                 for (const Packer& packer : column.packers()) {
                     sizes[nb::int_(static_cast<int>(packer.packing))] = packer.row_size;
                 }
                 return sizes;
             })
        .def_prop_ro("block_rows", [](const Blocks& column) { return column.block_rows(); })
        .def_prop_ro("array", [](const Blocks& column) {
            const bool is_one = column.blocks().size() == 1 && column.block_rows() >= column.capacity();
            expect(is_one, "The column is not one array.");
            return array_of(column.blocks()[0]);
        });
    module.def("take_columns", take_columns);
    module.def("pack_field_rows", pack_field_rows);
    module.def("unpack_field_rows", unpack_field_rows);
    nb::list names;
    for (const auto& [name, type] : PACKED_AS) {
        names.append(name);
    }
    module.attr("PACKINGS") = nb::tuple(names);
    module.attr("ROW_HEADER") = field_rows::HEADER;
    module.attr("ROW_SOUND") = Index{field_rows::SOUND};
    module.attr("ROW_BROKEN") = Index{field_rows::BROKEN};
    module.attr("ROW_OTHER") = Index{field_rows::OTHER};
}

}  // namespace replaybank::bindings
