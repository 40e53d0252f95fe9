// A small module that says which build of the core this processor can run.
#include <Python.h>

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace {

bool has_x86_64_v3() {
#ifdef __x86_64__
    unsigned a = 0;
    unsigned b = 0;
    unsigned c = 0;
    unsigned d = 0;
    const auto has_all = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
    constexpr unsigned BASIC = bit_SSSE3 | bit_FMA | bit_SSE4_1 | bit_SSE4_2 | bit_MOVBE | bit_POPCNT |
                               bit_OSXSAVE | bit_AVX | bit_F16C;
    if (__get_cpuid(1, &a, &b, &c, &d) == 0 || !has_all(c, BASIC)) {
        return false;
    }
    __asm__("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    const bool system_saves_registers = has_all(a, 6);
    return system_saves_registers && __get_cpuid_count(7, 0, &a, &b, &c, &d) != 0 &&
           has_all(b, bit_BMI | bit_AVX2 | bit_BMI2) && __get_cpuid(0x80000001, &a, &b, &c, &d) != 0 &&
           has_all(c, bit_LZCNT);
#else
    return false;
#endif
}

int fill(PyObject* module) {
    return PyModule_AddStringConstant(module, "BEST_BUILD", has_x86_64_v3() ? "x86_64_v3" : "baseline");
}

PyModuleDef_Slot slots[] = {{Py_mod_exec, reinterpret_cast<void*>(fill)}, {0, nullptr}};
PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "processor", nullptr, 0, nullptr, slots, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC PyInit_processor() {
    return PyModuleDef_Init(&definition);
}
