#include "numbers.h"

#include <cmath>
#include <limits>
#include <type_traits>
#include <utility>

namespace replaybank {
namespace {

using Kind = NumberType::Kind;

// Call `function` with a zero of the C++ type. A bool is a byte.
template <class Function>
auto with_type(NumberType type, const Function& function) {
    if (type.kind == Kind::real) {
        return type.size == 4 ? function(float{}) : function(double{});
    }
    const bool is_signed = type.kind == Kind::signed_whole;
    switch (type.size) {
        case 1:
            return is_signed ? function(std::int8_t{}) : function(std::uint8_t{});
        case 2:
            return is_signed ? function(std::int16_t{}) : function(std::uint16_t{});
        case 4:
            return is_signed ? function(std::int32_t{}) : function(std::uint32_t{});
        default:
            return is_signed ? function(std::int64_t{}) : function(std::uint64_t{});
    }
}

template <class T>
T item(const Numbers& numbers, Index at) {
    return load<T>(numbers.bytes + at * static_cast<Index>(sizeof(T)));
}

template <class To, class From>
bool is_held(From value, bool may_round) {
    using Limits = std::numeric_limits<To>;
    if constexpr (std::is_integral_v<From> && std::is_integral_v<To>) {
        return std::in_range<To>(value);
    } else if constexpr (std::is_integral_v<From>) {
        constexpr Index MOST = Index{1} << Limits::digits;
        return std::cmp_less_equal(value, MOST) && std::cmp_greater_equal(value, -MOST);
    } else if constexpr (std::is_integral_v<To>) {
        const double real = value;
        const double beyond = static_cast<double>(Limits::max()) + 1;
        const bool is_inside = real >= static_cast<double>(Limits::min()) && real < beyond;
        return is_inside && real == std::trunc(real) && (real != 0 || !std::signbit(real));
    } else {
        return std::abs(value) <= Limits::max() && (may_round || static_cast<To>(value) == value);
    }
}

bool all_held(const Numbers& values, NumberType type, bool may_round) {
    if (values.type == type) {
        return true;
    }
    if (!values.type.is_convertible() || !type.is_convertible()) {
        return false;
    }
    return with_type(values.type, [&]<class From>(From) {
        return with_type(type, [&]<class To>(To) {
            for (Index at = 0; at < values.count; ++at) {
                const From value = item<From>(values, at);
                const bool is_flag = value == 0 || value == 1;
                if (!is_held<To>(value, may_round) || (type.kind == Kind::boolean && !is_flag)) {
                    return false;
                }
            }
            return true;
        });
    });
}

}  // namespace

void convert(const Numbers& from, const Numbers& to) {
    if (from.type == to.type) {
        copy_bytes(to.bytes, from.bytes, from.count * from.type.size);
        return;
    }
    with_type(from.type, [&]<class From>(From) {
        with_type(to.type, [&]<class To>(To) {
            for (Index at = 0; at < from.count; ++at) {
                // NOLINTNEXTLINE(bugprone-signed-char-misuse)
                store(to.bytes + at * static_cast<Index>(sizeof(To)), static_cast<To>(item<From>(from, at)));
            }
        });
    });
}

bool fits(const Numbers& values, NumberType type) {
    return all_held(values, type, false);
}

bool fits_rounded(const Numbers& values, NumberType type) {
    return all_held(values, type, true);
}

bool in_range(const Numbers& values, std::span<const Index> low, std::span<const Index> high) {
    return with_type(values.type, [&]<class T>(T) {
        if constexpr (std::is_integral_v<T>) {
            Index bound = 0;
            for (Index at = 0; at < values.count; ++at) {
                const T value = item<T>(values, at);
                if (std::cmp_less(value, low[bound]) || std::cmp_greater(value, high[bound])) {
                    return false;
                }
                bound = bound + 1 < std::ssize(low) ? bound + 1 : 0;
            }
        }
        return std::is_integral_v<T>;
    });
}

}  // namespace replaybank
