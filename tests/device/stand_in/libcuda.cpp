// The two names that are looked up in libcuda.so.1. Every other function is asked of the first, and so of driver.py.
enum { SUCCESS = 0, NOT_SUPPORTED = 801 };
enum { FOUND = 0, NO_SUCH_SYMBOL = 1 };

extern "C" {

void *(*find_function)(const char *name);

int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long long flags, int *outcome) {
    *function = find_function(name);
    if (outcome) *outcome = *function ? FOUND : NO_SUCH_SYMBOL;
    return SUCCESS;
}

int cuGetExportTable(const void **table, const void *id) { return NOT_SUPPORTED; }
}
