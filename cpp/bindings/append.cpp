// Adding to a ring. These are methods of Python's `ObservationRing` and `Ring`, so a step needs no frame
// there.
#include "bindings/arrays.h"
#include "bindings/steps.h"

namespace replaybank::bindings {
namespace {

// `with lock: work()`
template <class Work>
void holding(const nb::object& lock, const Work& work) {
    call_method<"acquire">(lock);
    try {
        work();
    } catch (...) {
        call_method<"release">(lock);
        throw;
    }
    call_method<"release">(lock);
}

// It is safe to repeat.
void commit_stores(nb::handle ring, nb::handle first, nb::handle sides, nb::handle follows, nb::handle rest) {
    call_method<"_record">(ring, first, follows, rest);
    const auto stores = nb::cast<nb::list>(slot<"stores">(ring));
    for (std::size_t number = 0; number < stores.size(); ++number) {
        call_method<"commit">(nb::object(stores[number]), first, item(sides, static_cast<Index>(number)));
    }
    set_slot<"count">(ring, nb::int_(nb::cast<Index>(first) + static_cast<Index>(nb::len(follows))));
}

// Whether each observation is its environment's last in every store.
nb::object prepare_stores(nb::handle ring, nb::handle first, nb::handle envs, nb::handle sides,
                          nb::handle newest) {
    const auto stores = nb::cast<nb::list>(slot<"stores">(ring));
    nb::object follows;
    for (std::size_t number = 0; number < stores.size(); ++number) {
        const nb::object own = call_method<"prepare">(nb::object(stores[number]), first, envs,
                                                      item(sides, static_cast<Index>(number)), newest);
        follows = number == 0 ? own : follows & own;
    }
    expect(follows.is_valid(), "A ring has no stores.");
    return follows;
}

void commit_whole(nb::handle ring, nb::handle first, nb::handle sides, nb::handle follows, nb::handle rest) {
    holding(slot<"lock">(ring), [&] {
        try {
            commit_stores(ring, first, sides, follows, rest);
        } catch (...) {  // An interrupt may come while a store's Python runs.
            commit_stores(ring, first, sides, follows, rest);
            throw;
        }
    });
}

void append_steps(nb::handle ring, nb::handle envs, nb::handle sides, nb::handle newest, nb::handle rest) {
    const nb::object first = slot<"count">(ring);
    commit_whole(ring, first, sides, prepare_stores(ring, first, envs, sides, newest), rest);
}

void append_recorded(nb::handle ring, nb::handle sides, nb::handle follows, nb::handle rest, Index skipped) {
    const nb::int_ first(whole_slot<"count">(ring) + skipped);
    const nb::int_ size(nb::len(follows));
    const auto stores = nb::cast<nb::list>(slot<"stores">(ring));
    nb::list prepared;
    for (std::size_t number = 0; number < stores.size(); ++number) {
        prepared.append(call_method<"prepare_recorded">(nb::object(stores[number]), first, size,
                                                        item(sides, static_cast<Index>(number))));
    }
    commit_whole(ring, first, prepared, follows, rest);
}

Index add_steps(nb::handle ring, nb::handle given) {
    Index first_id = 0;
    holding(slot<"writing">(ring), [&] {
        const Index first = whole_slot<"count">(ring);
        const auto size = static_cast<Index>(nb::len(item(given, STREAMS)));
        const bool is_recorded = !item(given, RECORDED).is_none();
        const bool needs_way =
            is_recorded || !slot<"disk">(ring).is_none() || first + size > whole_slot<"_grows_past">(ring);
        const nb::object steps = needs_way ? call_method<"_make_way_for">(ring, given) : nb::borrow(given);
        if (is_recorded || size == 0) {
            call_method<"_add_others">(ring, steps);
        } else {
            const nb::object newest = slot<"newest">(slot<"index">(ring));
            append_steps(ring, item(steps, STREAMS), item(steps, SIDES), newest, steps);
        }
        first_id = whole_slot<"base">(ring) + first;
    });
    return first_id;
}

}  // namespace

void bind_append(nb::module_& module) {
    module.attr("add_steps") = nb::cpp_function(add_steps, nb::is_method());
    module.attr("append_steps") = nb::cpp_function(append_steps, nb::is_method());
    module.attr("append_recorded") = nb::cpp_function(append_recorded, nb::is_method());
    module.attr("commit_stores") = nb::cpp_function(commit_stores, nb::is_method());
}

}  // namespace replaybank::bindings
