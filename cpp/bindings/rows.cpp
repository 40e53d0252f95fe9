// What is kept in plain arrays, such as small observations.
#include "bindings/arrays.h"
#include "storage/plain.h"

namespace replaybank::bindings {
namespace {

nb::object as_bytes(nb::handle given) {
    const AnyArray batch = AnyArray::in_c_order(given);
    const Index rows = batch.length(0);
    const Shape row = Shape().extend(batch.lengths().subspan(1));
    const nb::object byte = checked(reinterpret_cast<PyObject*>(PyArray_DescrFromType(NPY_UINT8)));
    return batch.view(0, {rows, row.count() * batch.type().size}, byte).object;
}

// Store rows from transition `first` on, in an array that is a ring. They must fit its type.
void write_rows(nb::handle given_array, Index first, nb::handle given_values) {
    const AnyArray array(nb::borrow(given_array));
    const Numbers to = array.numbers();
    const Index capacity = array.length(0);
    AnyArray values = AnyArray::in_c_order(given_values);
    const bool is_convertible = values.type().is_convertible() && to.type.is_convertible();
    if (!values.is_plain() || !(is_convertible || values.type() == to.type)) {
        values = values.cast(array.dtype());
    }
    const Numbers from = values.numbers();
    expect(first >= 0 && capacity > 0 && values.length(0) <= capacity &&
               from.count * capacity == values.length(0) * to.count,
           "The rows do not match their array.");
    expect(PyArray_ISWRITEABLE(array.get()) && fits_rounded(from, to.type),
           "The values do not fit their array.");
    const Index start = first % capacity * (to.count / capacity);
    const Index before_end = std::min(from.count, to.count - start);
    without_gil(from.count * from.type.size, [&] {
        convert(from.part(0, before_end), to.part(start, before_end));
        if (before_end < from.count) {
            convert(from.part(before_end, from.count - before_end), to);
        }
    });
}

using Links32 = Array<LinkedRows::Link>;

// An array for each column of places. The second side is the next observations, or with `links` those aside.
nb::list take_observations(const nb::list& given_sides, nb::handle given_links, nb::handle given_places) {
    const AnyArray obs(given_sides[0]);
    const AnyArray next_obs(given_sides[given_sides.size() - 1]);
    const std::span<const Byte> sides[2] = {obs.bytes(), next_obs.bytes()};
    const Links32 links(given_links);
    const Array<const Index> places(given_places);
    const Index capacity = obs.length(0);
    const Index items = places.array.length(0);
    const Index columns = places.array.length(1);
    expect(capacity > 0 && sides[0].size() == sides[1].size() &&
               (links.count() == 0 || links.count() == capacity),
           "The sides differ in size.");
    const Index size = std::ssize(sides[0]) / capacity;
    const auto found = aligned_arrays(columns, Shape{items}.extend(obs.lengths().subspan(1)), obs.dtype());
    for (Index column = 0; column < columns && items > 0; ++column) {
        Byte* out = found[column].bytes().data();
        without_gil(items * size, [&] {
            take_rows({sides[0].data(), sides[1].data(), links, capacity, size}, &places[column], columns,
                      items, out);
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

// Adds to a `PlainStore` that has an array for each side.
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

    void prepare_recorded(Index first, Index count, nb::handle /*sides*/) {
        end_ = end_ == first ? first + count : NONE;
    }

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

// Adds to one that has links.
class LinkedWriter {
public:
    LinkedWriter(const nb::list& arrays, nb::handle links, Index count)
        : obs_(arrays[0]),
          aside_(arrays[1]),
          links_(links),
          size_(checked_size(count)),
          rows_(obs_.writable_bytes().data(), aside_.writable_bytes().data(), links_, size_, count) {}

    nb::object prepare(Index first, nb::handle given_envs, nb::handle given_sides, nb::handle given_newest) {
        const Array<const Index> envs(given_envs);
        const Array<const Index> newest(given_newest);
        expect(first >= 0 && all_below(envs, newest.count()), "The environments do not match their store.");
        first_ = NONE;
        before_.resize(envs.size());
        with_sides(given_sides, [&](const Byte* obs, const Byte* next_obs) {
            rows_.match(first, envs, newest, obs, next_obs, before_);
        });
        const nb::object follows = which_follow();
        first_ = first;
        return follows;
    }

    void prepare_recorded(Index first, Index count, nb::handle sides) {
        expect(first >= 0 && count >= 0, "The rows do not match their store.");
        first_ = NONE;
        before_.resize(count);
        with_sides(sides, [&](const Byte* obs, const Byte* next_obs) {
            rows_.match_within(first, obs, next_obs, before_);
        });
        first_ = first;
    }

    // A repeat does nothing.
    void commit(Index first, nb::handle sides) {
        if (first == first_) {
            with_sides(sides, [&](const Byte* obs, const Byte* next_obs) {
                rows_.append(first, obs, next_obs, before_);
            });
            first_ = NONE;
            if (before_.size() > MOST_KEPT) {
                before_ = std::vector<Index>();
            }
        }
    }

    Index rows_aside() const { return rows_.rows_aside(); }
    Index nbytes() const {
        return rows_.spare_bytes() + static_cast<Index>(before_.capacity() * sizeof(Index));
    }

private:
    static constexpr std::size_t MOST_KEPT = 4096;

    Index checked_size(Index count) const {
        const Index capacity = links_.count();
        const auto is_inside = [&](Index link) { return link >= -capacity && link < capacity; };
        expect(capacity > 0 && obs_.length(0) == capacity && aside_.bytes().size() == obs_.bytes().size() &&
                   count >= 0 &&
                   std::all_of(links_.begin(), links_.begin() + std::min(count, capacity), is_inside),
               "The links do not match their arrays.");
        return std::ssize(obs_.bytes()) / capacity;
    }

    nb::object which_follow() const {
        const Index count = std::ssize(before_);
        const Index starts = std::ranges::count(before_, NONE);
        if (starts == 0 || starts == count) {
            return starts == 0 ? constant_array<bool, true>(count) : constant_array<bool, false>(count);
        }
        const auto follows = Array<bool>::empty({count});
        std::transform(before_.begin(), before_.end(), follows.begin(), [](Index x) { return x != NONE; });
        return follows.array.object;
    }

    AnyArray side(nb::handle sides, Index number) const {
        AnyArray array = AnyArray::in_c_order(item(sides, number));
        if (!array.is_plain() || array.type() != obs_.type()) {
            array = array.cast(obs_.dtype());
        }
        expect(
            std::ssize(before_) <= links_.count() && std::ssize(array.bytes()) == std::ssize(before_) * size_,
            "The observations do not match their store.");
        return array;
    }

    template <class Work>
    void with_sides(nb::handle sides, const Work& work) const {
        const AnyArray obs = side(sides, 0);
        const AnyArray next_obs = side(sides, 1);
        const Byte* bytes[] = {obs.bytes().data(), next_obs.bytes().data()};
        without_gil(std::ssize(before_) * size_, [&] { work(bytes[0], bytes[1]); });
    }

    AnyArray obs_;
    AnyArray aside_;
    Links32 links_;
    Index size_;
    LinkedRows rows_;
    std::vector<Index> before_;  // as `match` gave it
    Index first_ = NONE;         // of the transitions that have been prepared, and not committed
};

}  // namespace

void bind_rows(nb::module_& module) {
    module.def("as_bytes", as_bytes);
    module.def("in_c_order", [](nb::handle batch) { return AnyArray::in_c_order(batch).object; });
    module.def("fits", [](nb::handle values, nb::handle dtype) {
        return fits(AnyArray::in_c_order(values).numbers(), type_of(dtype));
    });
    module.def("write_rows", write_rows);
    module.def("take_observations", take_observations);
    module.def("compare_latest", compare_latest, nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
    nb::class_<PlainWriter>(module, "PlainWriter")
        .def(nb::init<const nb::list&, Index>())
        .def("prepare", &PlainWriter::prepare)
        .def("prepare_recorded", &PlainWriter::prepare_recorded)
        .def("commit", &PlainWriter::commit)
        .def_prop_ro("nbytes", &PlainWriter::nbytes);
    nb::class_<LinkedWriter>(module, "LinkedWriter")
        .def(nb::init<const nb::list&, nb::handle, Index>())
        .def("prepare", &LinkedWriter::prepare)
        .def("prepare_recorded", &LinkedWriter::prepare_recorded)
        .def("commit", &LinkedWriter::commit)
        .def_prop_ro("rows_aside", &LinkedWriter::rows_aside)
        .def_prop_ro("nbytes", &LinkedWriter::nbytes);
}

}  // namespace replaybank::bindings
