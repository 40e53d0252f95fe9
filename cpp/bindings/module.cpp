// The extension module. It is built once for each instruction set, with its name in REPLAYBANK_MODULE.
#define REPLAYBANK_IMPORTS_NUMPY
#include "bindings/arrays.h"

NB_MODULE(REPLAYBANK_MODULE, module) {
    using namespace replaybank::bindings;
    if (PyArray_ImportNumPyAPI() != 0) {
        throw nb::python_error();
    }
    nb::set_leak_warnings(false);  // A user's bank may well outlive the interpreter's last collection.
    module.def("set_together", [](nb::handle owner, const nb::kwargs& members) {
        for (const auto [name, value] : members) {
            nb::setattr(owner, name, value);
        }
    });
    bind_codecs(module);
    bind_frames(module);
    bind_columns(module);
    bind_rows(module);
    bind_steps(module);
    bind_ring(module);
    bind_append(module);
    bind_sampling(module);
    bind_device(module);
}
