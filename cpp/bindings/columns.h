// NumPy arrays as a ring's columns.
#pragma once

#include "bindings/arrays.h"
#include "table.h"

namespace replaybank::bindings {

inline Column column_of(const AnyArray& array) {
    const Numbers numbers = array.numbers();
    const Index capacity = array.length(0);
    return {numbers, capacity, capacity > 0 ? numbers.count / capacity : 0};
}

// Values for a column, in C order and in a type that the core can convert to the array's.
inline AnyArray values_for(const AnyArray& array, nb::handle given) {
    const AnyArray values = AnyArray::in_c_order(given);
    const bool is_convertible = values.type().is_convertible() && array.type().is_convertible();
    const bool is_usable = values.is_plain() && (is_convertible || values.type() == array.type());
    return is_usable ? values : values.cast(array.dtype());
}

}  // namespace replaybank::bindings
