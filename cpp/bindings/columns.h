// A ring's column, whose blocks are NumPy's arrays.
#pragma once

#include "bindings/arrays.h"
#include "table.h"

namespace replaybank::bindings {

class Blocks : public Column {
public:
    Blocks(Index capacity, const nb::tuple& shape, nb::handle dtype, Index shift, Index packings);

    // So many rows as an array of the column's type, or None if that would change a value.
    nb::object values_of(nb::handle given, Index rows) const;

    nb::object take_rows(nb::handle slots) const;
    nb::object empty_block(const Packer& packer, Index rows) const;

protected:
    Memory allocate(const Packer& packer, Index rows) const override;

private:
    nb::object dtype_;
    Shape shape_;
};

}  // namespace replaybank::bindings
