// The two stages of adding to an `ObservationRing`. As methods of that class, they spare each step its
// frames.
#include "bindings/arrays.h"

namespace replaybank::bindings {
namespace {

// It is safe to repeat.
void commit_stores(nb::handle ring, nb::handle first, nb::handle sides, nb::handle follows, nb::handle rest) {
    call_method<"_record">(ring, first, follows, rest);
    const auto stores = nb::cast<nb::list>(member<"stores">(ring));
    for (std::size_t number = 0; number < stores.size(); ++number) {
        call_method<"commit">(nb::object(stores[number]), first, item(sides, static_cast<Index>(number)));
    }
    nb::setattr(ring, interned<"count">(),
                nb::int_(nb::cast<Index>(first) + static_cast<Index>(nb::len(follows))));
}

// Whether each observation is its environment's last in every store.
nb::object prepare_stores(nb::handle ring, nb::handle first, nb::handle envs, nb::handle sides,
                          nb::handle newest) {
    const auto stores = nb::cast<nb::list>(member<"stores">(ring));
    nb::object follows;
    for (std::size_t number = 0; number < stores.size(); ++number) {
        const nb::object own = call_method<"prepare">(nb::object(stores[number]), first, envs,
                                                      item(sides, static_cast<Index>(number)), newest);
        follows = number == 0 ? own : follows & own;
    }
    expect(follows.is_valid(), "A ring has no stores.");
    return follows;
}

void append_steps(nb::handle ring, nb::handle envs, nb::handle sides, nb::handle newest, nb::handle rest) {
    const nb::object first = member<"count">(ring);
    const nb::object follows = prepare_stores(ring, first, envs, sides, newest);
    const nb::object lock = member<"lock">(ring);
    call_method<"acquire">(lock);
    std::exception_ptr error;
    // An interrupt may come while a store's Python runs. The second try then finishes the commit.
    for (int tries = 0; tries < 2; ++tries) {
        try {
            commit_stores(ring, first, sides, follows, rest);
            break;
        } catch (...) {
            error = std::current_exception();
        }
    }
    call_method<"release">(lock);
    if (error) {
        std::rethrow_exception(error);
    }
}

}  // namespace

void bind_append(nb::module_& module) {
    module.attr("append_steps") = nb::cpp_function(append_steps, nb::is_method());
    module.attr("commit_stores") = nb::cpp_function(commit_stores, nb::is_method());
}

}  // namespace replaybank::bindings
