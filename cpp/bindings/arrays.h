// NumPy's arrays as spans. NumPy's own C interface takes nanoseconds, where the buffer protocol takes
// hundreds.
#pragma once

#include <initializer_list>
#include <type_traits>
#include <vector>

#include "bindings/python.h"
#include "numbers.h"

#define NPY_NO_DEPRECATED_API NPY_1_23_API_VERSION
#define NPY_TARGET_VERSION NPY_1_23_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL replaybank_numpy
#ifndef REPLAYBANK_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

namespace replaybank::bindings {

class Shape {
public:
    // Two constructors, since GCC 11 refuses `Shape{1, 2}` if the list has a default value.
    Shape() : Shape(std::initializer_list<Index>()) {}
    Shape(std::initializer_list<Index> lengths) { extend(std::span(lengths)); }

    static Shape of_tuple(nb::handle tuple);

    template <class Length>
    Shape& extend(std::span<const Length> lengths) {
        expect(axes_ + lengths.size() <= MAX_AXES, "An array has too many axes.");
        for (const Length length : lengths) {
            lengths_[axes_++] = length;
        }
        return *this;
    }

    std::span<const npy_intp> lengths() const { return {lengths_, axes_}; }
    Index count() const;

    // For so few numbers, a loop is quicker than the `memcmp` that `std::equal` becomes.
    bool is(std::span<const npy_intp> other) const {
        return std::ranges::equal(lengths(), other, [](npy_intp a, npy_intp b) { return a == b; });
    }

private:
    static constexpr std::size_t MAX_AXES = 64;

    npy_intp lengths_[MAX_AXES];
    std::size_t axes_ = 0;
};

// An array of any dtype, which this keeps alive.
class AnyArray {
public:
    explicit AnyArray(nb::object array);

    static AnyArray empty(const Shape& shape, nb::handle dtype);

    // The array itself if it is in C order, or else a copy that is.
    static AnyArray in_c_order(nb::handle value);

    PyArrayObject* get() const { return reinterpret_cast<PyArrayObject*>(object.ptr()); }
    nb::handle dtype() const { return reinterpret_cast<PyObject*>(PyArray_DESCR(get())); }
    std::span<const npy_intp> lengths() const {
        return {PyArray_DIMS(get()), static_cast<std::size_t>(PyArray_NDIM(get()))};
    }
    Index length(std::size_t axis) const;
    bool is_plain() const { return PyArray_IS_C_CONTIGUOUS(get()) && PyArray_ISNOTSWAPPED(get()); }
    NumberType type() const;

    // These need C order.
    std::span<Byte> bytes() const;
    std::span<Byte> writable_bytes() const;
    Numbers numbers() const;

    // An array over its bytes from `offset` on.
    AnyArray view(Index offset, const Shape& shape, nb::handle dtype) const;
    AnyArray cast(nb::handle dtype) const;

    nb::object object;
};

inline NumberType type_of(nb::handle dtype) {
    auto* descriptor = reinterpret_cast<PyArray_Descr*>(dtype.ptr());
    const bool is_number =
        PyArray_DescrCheck(dtype.ptr()) && (descriptor->kind == 'b' || descriptor->kind == 'i' ||
                                            descriptor->kind == 'u' || descriptor->kind == 'f');
    if (!is_number) {
        refuse_type("Expected a dtype of real numbers.");
    }
    return {static_cast<NumberType::Kind>(descriptor->kind), PyDataType_ELSIZE(descriptor)};
}

inline AnyArray::AnyArray(nb::object array) : object(std::move(array)) {
    if (!PyArray_Check(object.ptr())) {
        refuse_type("Expected a NumPy array.");
    }
}

inline Index AnyArray::length(std::size_t axis) const {
    expect(axis < lengths().size(), "An array has too few axes.");
    return lengths()[axis];
}

inline NumberType AnyArray::type() const {
    return type_of(dtype());
}

inline std::span<Byte> AnyArray::bytes() const {
    expect(PyArray_IS_C_CONTIGUOUS(get()), "An array is not in C order.");
    Index size = PyArray_ITEMSIZE(get());
    for (const Index length : lengths()) {
        size *= length;
    }
    return {static_cast<Byte*>(PyArray_DATA(get())), static_cast<std::size_t>(size)};
}

// New arrays of one shape, each aligned as torch aligns its tensors.
std::vector<AnyArray> aligned_arrays(Index count, const Shape& shape, nb::handle dtype);

nb::list as_list(std::span<const AnyArray> arrays);

template <class Number>
constexpr int type_number() {
    if constexpr (std::is_same_v<Number, bool>) {
        return NPY_BOOL;
    } else if constexpr (std::is_floating_point_v<Number>) {
        return sizeof(Number) == 4 ? NPY_FLOAT32 : NPY_FLOAT64;
    } else if constexpr (std::is_signed_v<Number>) {
        return sizeof(Number) == 1 ? NPY_INT8 : sizeof(Number) == 4 ? NPY_INT32 : NPY_INT64;
    } else {
        return sizeof(Number) == 1 ? NPY_UINT8 : sizeof(Number) == 2 ? NPY_UINT16 : NPY_UINT32;
    }
}

enum class Access : Byte {
    read,    // It is converted if it has to be.
    borrow,  // It is used where it is. A closed log's arrays are mapped read-only, and are never written.
    write,
};

AnyArray typed_array(nb::handle value, int type_number, Access access);
AnyArray new_typed_array(const Shape& shape, int type_number, bool is_cleared);

// An array as a span. An `Item` is a `Number`, or a struct of them that stands for a row.
template <class Item, class Number = std::remove_const_t<Item>>
struct Array : std::span<Item> {
    explicit Array(nb::handle value, Access access = std::is_const_v<Item> ? Access::read : Access::write)
        : Array(typed_array(value, type_number<Number>(), access)) {}

    static Array empty(const Shape& shape) {
        return Array(new_typed_array(shape, type_number<Number>(), false));
    }
    static Array zeros(const Shape& shape) {
        return Array(new_typed_array(shape, type_number<Number>(), true));
    }

    Index count() const { return std::ssize(*this); }

    AnyArray array;

private:
    explicit Array(AnyArray typed) : std::span<Item>(items_of(typed)), array(std::move(typed)) {}

    static std::span<Item> items_of(const AnyArray& typed) {
        const auto bytes = typed.bytes();
        return {reinterpret_cast<Item*>(bytes.data()), bytes.size() / sizeof(Item)};
    }
};

// A read-only array of equal items. Most steps need the same one as the step before, so the last is kept.
template <class Item, Item VALUE>
nb::object constant_array(Index count) {
    constexpr Index MOST_KEPT = 1 << 16;
    static PyObject* last = nullptr;
    if (last != nullptr && PyArray_DIM(reinterpret_cast<PyArrayObject*>(last), 0) == count) {
        return nb::borrow(last);
    }
    const auto made = Array<Item>::empty({count});
    std::fill(made.begin(), made.end(), VALUE);
    PyArray_CLEARFLAGS(made.array.get(), NPY_ARRAY_WRITEABLE);
    if (count <= MOST_KEPT) {
        Py_XDECREF(std::exchange(last, made.array.object.inc_ref().ptr()));
    }
    return made.array.object;
}

// A vector as an array, with a row for each item if that is a struct.
template <class Item>
nb::object as_array(const std::vector<Item>& items) {
    constexpr Index WIDTH = sizeof(Item) / sizeof(Index);  // NOLINT(bugprone-sizeof-expression)
    const auto result =
        Array<Item, Index>::empty(WIDTH > 1 ? Shape{std::ssize(items), WIDTH} : Shape{std::ssize(items)});
    std::copy(items.begin(), items.end(), result.begin());
    return result.array.object;
}

inline bool all_below(std::span<const Index> numbers, Index limit) {
    return std::all_of(numbers.begin(), numbers.end(), [&](Index x) { return x >= 0 && x < limit; });
}

}  // namespace replaybank::bindings
