// The columns of a ring: what is kept with each transition in a plain array.
#pragma once

#include <algorithm>

#include "numbers.h"

namespace replaybank {

// Transition `n` has the row `n % capacity`. The array's type may be narrower than that of its values.
struct Column {
    Numbers array;
    Index capacity;
    Index width;  // the numbers in a row

    Numbers row(Index slot) const { return array.part(slot * width, width); }

    // Store the rows from transition `first` on. They must fit the array's type, and its capacity.
    void write(Index first, const Numbers& values) const {
        const Index start = first % capacity * width;
        const Index before_end = std::min(values.count, array.count - start);
        convert(values.part(0, before_end), array.part(start, before_end));
        if (before_end < values.count) {
            convert(values.part(before_end, values.count - before_end), array);
        }
    }

    // Copy the rows in these slots, in the array's own type.
    void gather(std::span<const Index> slots, Byte* out) const {
        const Index size = width * array.type.size;
        if (size == 1) {
            gather_as(slots, 1, out);
        } else if (size == 4) {
            gather_as(slots, 4, out);
        } else {
            gather_as(slots, size, out);
        }
    }

private:
    [[gnu::always_inline]] void gather_as(std::span<const Index> slots, Index size, Byte* out) const {
        const Byte* rows = array.bytes;
        for (const Index slot : slots) {
            copy_row(out, rows + slot * size, size);
            out += size;
        }
    }
};

}  // namespace replaybank
