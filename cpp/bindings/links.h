// An array of links, of either width.
#pragma once

#include "bindings/arrays.h"
#include "sampling/chain.h"

namespace replaybank::bindings {

// The caller keeps the array alive.
inline Links links_of(nb::handle array, Index capacity) {
    Links links;
    if (AnyArray(nb::borrow(array)).type().size == 2) {
        links.short_ones = Array<std::uint16_t>(array, Access::borrow);
    } else {
        links.long_ones = Array<std::uint32_t>(array, Access::borrow);
    }
    const Index size = std::ssize(links.short_ones) + std::ssize(links.long_ones);
    expect(size == 0 || size >= capacity, "The links do not match the marks.");
    return links;
}

}  // namespace replaybank::bindings
