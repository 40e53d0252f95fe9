// Checking the values of a step, and giving them the dtypes and the one leading axis that a ring takes.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <numeric>
#include <optional>

#include "bindings/arrays.h"
#include "sampling/chain.h"

namespace replaybank::bindings {
namespace {

// What one array of a step must be. Python's `convert` is given whatever is not plainly that: a tensor, a
// list, or a mistake, for which it has the words.
class Form {
public:
    Form(nb::handle dtype, nb::handle shape, std::vector<Index> low, std::vector<Index> high, bool may_cast,
         nb::handle convert)
        : dtype_(nb::borrow(dtype)),
          type_(type_of(dtype)),
          shape_(Shape::of_tuple(shape)),
          low_(std::move(low)),
          high_(std::move(high)),
          may_cast_(may_cast),
          convert_(nb::borrow(convert)) {
        expect(low_.size() == high_.size(), "The bounds differ in length.");
    }

    nb::object check(nb::handle value, const Shape& lead, nb::handle lead_tuple) const {
        const auto accepted =
            PyArray_CheckExact(value.ptr()) ? from_array(value, lead) : from_scalar(value, lead);
        return accepted ? accepted->object : call(convert_, value, lead_tuple);
    }

private:
    Shape rows(const Shape& lead) const { return Shape{lead.count()}.extend(shape_.lengths()); }

    bool is_in_range(const Numbers& numbers) const { return low_.empty() || in_range(numbers, low_, high_); }

    std::optional<AnyArray> copied(const Numbers& numbers, const Shape& lead) const {
        if (numbers.type != type_ && !(may_cast_ && fits_rounded(numbers, type_))) {
            return std::nullopt;
        }
        AnyArray copy = AnyArray::empty(rows(lead), dtype_);
        convert(numbers, copy.numbers());
        return is_in_range(copy.numbers()) ? std::optional(copy) : std::nullopt;
    }

    std::optional<AnyArray> from_array(nb::handle value, const Shape& lead) const {
        const AnyArray array(nb::borrow(value));
        const auto lengths = array.lengths();
        const std::size_t axes = lead.lengths().size();
        const bool has_shape =
            lengths.size() >= axes && lead.is(lengths.first(axes)) && shape_.is(lengths.subspan(axes));
        if (!has_shape || !PyArray_ISNOTSWAPPED(array.get()) || !PyArray_ISNUMBER(array.get()) ||
            PyArray_ISCOMPLEX(array.get())) {
            return std::nullopt;
        }
        if (!array.is_plain()) {
            return axes == 1 && array.type() == type_ && low_.empty() ? std::optional(array) : std::nullopt;
        }
        if (array.type() != type_) {
            return copied(array.numbers(), lead);
        }
        if (!low_.empty() && !is_in_range(array.numbers())) {
            return std::nullopt;
        }
        return axes == 1 ? array : array.view(0, rows(lead), dtype_);
    }

    std::optional<AnyArray> from_scalar(nb::handle value, const Shape& lead) const {
        if (!lead.lengths().empty() || !shape_.lengths().empty()) {
            return std::nullopt;
        }
        Byte bytes[8] = {};
        if (PyFloat_CheckExact(value.ptr())) {
            store(bytes, PyFloat_AS_DOUBLE(value.ptr()));
            return copied({bytes, {NumberType::Kind::real, 8}, 1}, lead);
        }
        if (PyLong_CheckExact(value.ptr()) || PyBool_Check(value.ptr())) {
            int overflows = 0;
            store<Index>(bytes, PyLong_AsLongLongAndOverflow(value.ptr(), &overflows));
            return overflows == 0 ? copied({bytes, {NumberType::Kind::signed_whole, 8}, 1}, lead)
                                  : std::nullopt;
        }
        if (PyArray_IsScalar(value.ptr(), Generic)) {
            return from_array(checked(PyArray_FromScalar(value.ptr(), nullptr)), lead);
        }
        return std::nullopt;
    }

    nb::object dtype_;
    NumberType type_;
    Shape shape_;
    std::vector<Index> low_;
    std::vector<Index> high_;
    bool may_cast_;
    nb::object convert_;
};

// False if they are certainly not the same memory.
bool may_be_one(nb::handle obs, nb::handle next_obs) {
    if (PyArray_Check(obs.ptr()) && PyArray_Check(next_obs.ptr())) {
        return PyArray_DATA(AnyArray(nb::borrow(obs)).get()) ==
               PyArray_DATA(AnyArray(nb::borrow(next_obs)).get());
    }
    return !PyLong_Check(obs.ptr()) && !PyArray_IsScalar(obs.ptr(), Generic);
}

// Gives each step's marks, and whether any ends an episode.
std::pair<nb::object, bool> end_marks(nb::handle given_terminated, nb::handle given_truncated) {
    const Array<const bool> terminated(given_terminated);
    const Array<const bool> truncated(given_truncated);
    expect(terminated.size() == truncated.size(), "The flags differ in length.");
    const auto first = std::as_bytes(std::span(terminated));  // A user's array of bools may hold any bytes.
    const auto second = std::as_bytes(std::span(truncated));
    const auto is_set = [](std::byte flag) { return flag != std::byte{}; };
    if (std::ranges::none_of(first, is_set) && std::ranges::none_of(second, is_set)) {
        return {constant_array<Byte, 0>(terminated.count()), false};
    }
    const auto marks = Array<Byte>::empty({terminated.count()});
    for (Index at = 0; at < marks.count(); ++at) {
        marks[at] = (is_set(first[at]) ? TERMINATED : 0) | (is_set(second[at]) ? TRUNCATED : 0);
    }
    return {marks.array.object, true};
}

// The forms of `obs`'s arrays, of as many for `next_obs`, and of any number of others.
struct StepForm {
    Index observations;
    std::vector<Form> forms;

    // Gives a pair of arrays for each of the observation's, the other arrays, and whether a pair may be one.
    nb::tuple check(const nb::list& values, const nb::tuple& lead) const {
        const Checked found = checked_values(values, lead, 0);
        return nb::make_tuple(found.sides, found.others, found.may_share);
    }

    // The same, where the last two are `terminated` and `truncated`. What `end_marks` makes of them comes
    // last.
    nb::tuple check_with_ends(const nb::list& values, const nb::tuple& lead) const {
        const Checked found = checked_values(values, lead, 2);
        const auto [marks, has_ends] = end_marks(found.last[0], found.last[1]);
        return nb::make_tuple(found.sides, found.others, found.may_share, marks, has_ends);
    }

    struct Checked {
        nb::list sides;
        nb::list others;
        nb::object last[2];
        bool may_share = false;
    };

    Checked checked_values(const nb::list& values, const nb::tuple& lead_tuple, Index apart) const {
        const Index count = std::ssize(forms);
        expect(values.size() == forms.size() && count >= 2 * observations + apart,
               "A step has the wrong number of arrays.");
        const Shape lead = Shape::of_tuple(lead_tuple);
        const auto checked_at = [&](Index at) { return forms[at].check(item(values, at), lead, lead_tuple); };
        Checked found;
        for (Index at = 0; at < observations; ++at) {
            const nb::object obs = checked_at(at);
            found.sides.append(nb::make_tuple(obs, checked_at(observations + at)));
            found.may_share =
                found.may_share || may_be_one(item(values, at), item(values, observations + at));
        }
        for (Index at = 2 * observations; at < count - apart; ++at) {
            found.others.append(checked_at(at));
        }
        for (Index at = 0; at < apart; ++at) {
            found.last[at] = checked_at(count - apart + at);
        }
        return found;
    }
};

// What makes a named tuple of its first items, without the Python frame of its own constructor.
template <class... Handles>
nb::object tuple_maker(const nb::type_object& type, const nb::tuple& defaults) {
    auto* kind = reinterpret_cast<PyTypeObject*>(type.ptr());
    expect(PyType_IsSubtype(kind, &PyTuple_Type) != 0, "Expected a named tuple.");
    return nb::cpp_function([kind, type, defaults](Handles... items) {
        const nb::handle given[] = {items...};
        const Index first = std::ssize(given);
        const Index size = first + static_cast<Index>(defaults.size());
        nb::object made = checked(kind->tp_alloc(kind, size));
        for (Index at = 0; at < size; ++at) {
            PyTuple_SET_ITEM(made.ptr(), at,
                             (at < first ? given[at] : item(defaults, at - first)).inc_ref().ptr());
        }
#if PY_VERSION_HEX >= 0x030E0000
        reinterpret_cast<PyTupleObject*>(made.ptr())->ob_hash = -1;  // not yet worked out
#endif
        return made;
    });
}

}  // namespace

void bind_steps(nb::module_& module) {
    nb::class_<Form>(module, "Form")
        .def(nb::init<nb::handle, nb::handle, std::vector<Index>, std::vector<Index>, bool, nb::handle>());
    nb::class_<StepForm>(module, "StepForm")
        .def(nb::init<Index, std::vector<Form>>())
        .def("check", &StepForm::check)
        .def("check_with_ends", &StepForm::check_with_ends);
    module.def("maker_of_three", tuple_maker<nb::handle, nb::handle, nb::handle>);
    module.def("maker_of_four", tuple_maker<nb::handle, nb::handle, nb::handle, nb::handle>);
    module.def("end_marks", end_marks);
    module.def("count_from", [](Index first, Index count) {
        const auto numbers = Array<Index>::empty({count});
        std::iota(numbers.begin(), numbers.end(), first);
        return numbers.array.object;
    });
}

}  // namespace replaybank::bindings
