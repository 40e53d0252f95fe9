// What every binding needs of Python: members by name, calls back, and releasing the GIL.
#pragma once

#include <nanobind/nanobind.h>
#include <structmember.h>

#include <algorithm>
#include <chrono>
#include <exception>
#include <thread>
#include <utility>

#include "bytes.h"

namespace replaybank::bindings {

namespace nb = nanobind;

void bind_codecs(nb::module_& module);
void bind_frames(nb::module_& module);
void bind_columns(nb::module_& module);
void bind_rows(nb::module_& module);
void bind_steps(nb::module_& module);
void bind_ring(nb::module_& module);
void bind_append(nb::module_& module);
void bind_sampling(nb::module_& module);
void bind_device(nb::module_& module);

// Takes over the result of a function of Python's C interface, or throws its error.
inline nb::object checked(PyObject* result) {
    if (result == nullptr) {
        throw nb::python_error();
    }
    return nb::steal(result);
}

[[noreturn, gnu::cold, gnu::noinline]] inline void refuse(const char* problem) {
    throw nb::value_error(problem);
}

[[noreturn, gnu::cold, gnu::noinline]] inline void refuse_type(const char* problem) {
    throw nb::type_error(problem);
}

// For mistakes in the package's own Python. A user's are caught before they come here.
inline void expect(bool condition, const char* problem) {
    if (!condition) {
        refuse(problem);
    }
}

template <std::size_t SIZE>
struct Name {
    char text[SIZE] = {};

    constexpr Name(const char (&literal)[SIZE]) { std::copy_n(literal, SIZE, text); }
};

// It is made once, and not at each use.
template <Name NAME>
PyObject* interned() {
    static PyObject* const name = PyUnicode_InternFromString(NAME.text);
    return name;
}

template <Name NAME>
nb::object member(nb::handle owner) {
    return checked(PyObject_GetAttr(owner.ptr(), interned<NAME>()));
}

template <Name NAME>
Index whole_member(nb::handle owner) {
    return nb::cast<Index>(member<NAME>(owner));
}

// Where the instances of a class keep a member that it has in `__slots__`.
class Slot {
public:
    PyObject*& in(nb::handle owner, PyObject* (*name)()) {
        if (Py_TYPE(owner.ptr()) != type_) {
            find(Py_TYPE(owner.ptr()), name());
        }
        return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(owner.ptr()) + offset_);
    }

private:
    [[gnu::noinline]] void find(PyTypeObject* type, PyObject* name) {
        const nb::object found = checked(PyObject_GetAttr(reinterpret_cast<PyObject*>(type), name));
        expect(Py_IS_TYPE(found.ptr(), &PyMemberDescr_Type), "A member is not in __slots__.");
        const auto* descriptor = reinterpret_cast<const PyMemberDescrObject*>(found.ptr());
        expect(descriptor->d_member->type == T_OBJECT_EX &&
                   PyType_IsSubtype(type, descriptor->d_common.d_type) != 0,
               "A member is not in __slots__.");
        offset_ = descriptor->d_member->offset;
        Py_INCREF(type);  // so that no other class gets its address
        Py_XDECREF(std::exchange(type_, type));
    }

    PyTypeObject* type_ = nullptr;
    Py_ssize_t offset_ = 0;
};

template <Name NAME>
PyObject*& slot_in(nb::handle owner) {
    static Slot slot;
    return slot.in(owner, interned<NAME>);
}

// A `member` that is in `__slots__`, which takes a tenth of the time. A step reads some twenty.
template <Name NAME>
nb::object slot(nb::handle owner) {
    PyObject* const value = slot_in<NAME>(owner);
    expect(value != nullptr, "A member has not been set.");
    return nb::borrow(value);
}

template <Name NAME>
Index whole_slot(nb::handle owner) {
    return nb::cast<Index>(slot<NAME>(owner));
}

template <Name NAME>
void set_slot(nb::handle owner, nb::object value) {
    Py_XDECREF(std::exchange(slot_in<NAME>(owner), value.release().ptr()));
}

// A struct that points into Python's objects, and keeps them alive.
template <class T>
struct Owning : T {
    Owning() = default;
    Owning(T value, nb::object kept) : T(std::move(value)), kept(std::move(kept)) {}

    nb::object kept;
};

// While Python exits, it ends a daemon thread that asks for the GIL by unwinding its stack, which would abort
// the process in nanobind. Such a thread waits for the end instead, as it does by itself from Python 3.14 on.
template <class Call>
auto unless_exiting(const Call& call) {
    struct Guard {
        bool has_returned = false;

        ~Guard() {
            while (!has_returned) {
                std::this_thread::sleep_for(std::chrono::hours(1));
            }
        }
    } guard;
    const auto result = call();
    guard.has_returned = true;
    return result;
}

template <class... Handles>
nb::object call(nb::handle function, const Handles&... arguments) {
    PyObject* const given[] = {arguments.ptr()...};
    return checked(unless_exiting(
        [&] { return PyObject_Vectorcall(function.ptr(), given, std::size(given), nullptr); }));
}

template <Name NAME, class... Handles>
nb::object call_method(nb::handle owner, const Handles&... arguments) {
    PyObject* const given[] = {owner.ptr(), arguments.ptr()...};
    return checked(unless_exiting(
        [&] { return PyObject_VectorcallMethod(interned<NAME>(), given, std::size(given), nullptr); }));
}

// An item of a list or a tuple, which keeps it alive.
inline nb::handle item(nb::handle items, Index position) {
    PyObject* const sequence = items.ptr();
    const bool is_sequence = PyList_Check(sequence) || PyTuple_Check(sequence);
    expect(is_sequence && position < PySequence_Fast_GET_SIZE(sequence), "A list is too short, or is none.");
    return PySequence_Fast_GET_ITEM(sequence, position);
}

template <class Work>
void without_gil(const Work& work) {
    std::exception_ptr error;
    PyThreadState* state = PyEval_SaveThread();
    try {
        work();
    } catch (...) {
        error = std::current_exception();
    }
    unless_exiting([state] {
        PyEval_RestoreThread(state);
        return true;
    });
    if (error) {
        std::rethrow_exception(error);
    }
}

// The same for work on so many bytes. To win the GIL back from a busy thread takes milliseconds, so work of a
// few microseconds keeps it.
template <class Work>
void without_gil(Index bytes, const Work& work) {
    constexpr Index WORTH_RELEASING = 64 << 10;
    if (bytes < WORTH_RELEASING) {
        work();
    } else {
        without_gil(work);
    }
}

}  // namespace replaybank::bindings
