#include "bindings/arrays.h"

#include <functional>
#include <numeric>

#include "storage/layout.h"

namespace replaybank::bindings {
namespace {

// NumPy's functions take over a reference to it.
PyArray_Descr* new_reference(nb::handle dtype) {
    if (!PyArray_DescrCheck(dtype.ptr())) {
        refuse_type("Expected a NumPy dtype.");
    }
    return reinterpret_cast<PyArray_Descr*>(dtype.inc_ref().ptr());
}

nb::object new_array(const Shape& shape, nb::handle dtype, void* data, int flags) {
    const auto lengths = shape.lengths();
    return checked(PyArray_NewFromDescr(&PyArray_Type, new_reference(dtype), static_cast<int>(lengths.size()),
                                        lengths.data(), nullptr, data, flags, nullptr));
}

// Whether it is a batch of channel-first images that lie channel-last, as VecTransposeImage leaves them.
bool is_transposed(const AnyArray& array) {
    if (array.lengths().size() != 4) {
        return false;
    }
    Index stride = array.type().size;
    for (const int axis : {1, 3, 2, 0}) {
        if (array.length(axis) > 1 && PyArray_STRIDE(array.get(), axis) != stride) {
            return false;
        }
        stride *= array.length(axis);
    }
    return true;
}

}  // namespace

Shape Shape::of_tuple(nb::handle tuple) {
    Shape shape;
    for (Index axis = 0; axis < static_cast<Index>(nb::len(tuple)); ++axis) {
        const auto length = nb::cast<Index>(item(tuple, axis));
        shape.extend(std::span(&length, 1));
    }
    return shape;
}

Index Shape::count() const {
    return std::accumulate(lengths_, lengths_ + axes_, Index{1}, std::multiplies());
}

AnyArray AnyArray::empty(const Shape& shape, nb::handle dtype) {
    return AnyArray(new_array(shape, dtype, nullptr, 0));
}

AnyArray AnyArray::in_c_order(nb::handle value) {
    if (PyArray_Check(value.ptr())) {
        AnyArray array(nb::borrow(value));
        if (PyArray_IS_C_CONTIGUOUS(array.get())) {
            return array;
        }
        if (is_transposed(array)) {  // NumPy's copy is many times slower.
            AnyArray planes = empty(Shape().extend(array.lengths()), array.dtype());
            const auto* from = static_cast<const Byte*>(PyArray_DATA(array.get()));
            const auto to = planes.bytes();
            const Index size = std::ssize(to) / array.length(0);
            const Index channels = array.length(1);
            const Index unit = array.type().size;
            without_gil(std::ssize(to), [&] {
                for (Index at = 0; at < std::ssize(to); at += size) {
                    separate(from + at, size, channels, unit, &to[at]);
                }
            });
            return planes;
        }
    }
    return AnyArray(
        checked(unless_exiting([&] { return PyArray_FROM_OF(value.ptr(), NPY_ARRAY_C_CONTIGUOUS); })));
}

std::span<Byte> AnyArray::writable_bytes() const {
    expect(PyArray_ISWRITEABLE(get()), "An array is read-only.");
    return bytes();
}

Numbers AnyArray::numbers() const {
    expect(PyArray_ISNOTSWAPPED(get()), "An array is in the other byte order.");
    const auto all = bytes();
    const NumberType kind = type();
    return {all.data(), kind, std::ssize(all) / kind.size};
}

AnyArray AnyArray::view(Index offset, const Shape& shape, nb::handle dtype) const {
    const auto all = bytes();
    expect(offset >= 0 && offset + shape.count() * type_of(dtype).size <= std::ssize(all),
           "A view is too large.");
    AnyArray result(new_array(shape, dtype, all.data() + offset, PyArray_FLAGS(get()) & NPY_ARRAY_WRITEABLE));
    if (PyArray_SetBaseObject(result.get(), object.inc_ref().ptr()) != 0) {
        throw nb::python_error();
    }
    return result;
}

AnyArray AnyArray::cast(nb::handle dtype) const {
    PyArray_Descr* descriptor = new_reference(dtype);
    return AnyArray(checked(unless_exiting([&] { return PyArray_CastToType(get(), descriptor, 0); })));
}

// They share one allocation: malloc keeps a freed block of that size for the next batch, but gives two of
// half the size back to the system, and then every page faults again.
std::vector<AnyArray> aligned_arrays(Index count, const Shape& shape, nb::handle dtype) {
    const Index stride = round_up(shape.count() * type_of(dtype).size, CACHE_LINE);
    const AnyArray memory = new_typed_array({count * stride + CACHE_LINE}, NPY_UINT8, false);
    const Index start = -address_of(memory.bytes().data()) & (CACHE_LINE - 1);
    std::vector<AnyArray> arrays;
    arrays.reserve(count);
    for (Index number = 0; number < count; ++number) {
        arrays.push_back(memory.view(start + number * stride, shape, dtype));
    }
    return arrays;
}

nb::list as_list(std::span<const AnyArray> arrays) {
    nb::list list;
    for (const AnyArray& array : arrays) {
        list.append(array.object);
    }
    return list;
}

AnyArray typed_array(nb::handle value, int type_number, Access access) {
    if (PyArray_Check(value.ptr())) {
        auto* array = reinterpret_cast<PyArrayObject*>(value.ptr());
        const int found = PyArray_TYPE(array);
        const bool is_usable = access == Access::write ? PyArray_ISCARRAY(array) : PyArray_ISCARRAY_RO(array);
        if (is_usable && (found == type_number || PyArray_EquivTypenums(found, type_number) != 0)) {
            return AnyArray(nb::borrow(value));
        }
    }
    if (access != Access::read) {
        refuse_type("An array has the wrong dtype, is not in C order, or is read-only.");
    }
    return AnyArray(checked(
        unless_exiting([&] { return PyArray_FROM_OTF(value.ptr(), type_number, NPY_ARRAY_IN_ARRAY); })));
}

AnyArray new_typed_array(const Shape& shape, int type_number, bool is_cleared) {
    const auto lengths = shape.lengths();
    const int axes = static_cast<int>(lengths.size());
    return AnyArray(checked(is_cleared ? PyArray_ZEROS(axes, lengths.data(), type_number, 0)
                                       : PyArray_SimpleNew(axes, lengths.data(), type_number)));
}

}  // namespace replaybank::bindings
