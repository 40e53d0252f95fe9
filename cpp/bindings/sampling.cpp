// Drawing transitions, and following them along their episodes.
#include <array>
#include <numeric>
#include <stdexcept>
#include <string>

#include "bindings/links.h"
#include "sampling/n_step.h"
#include "sampling/random.h"
#include "sampling/sum_tree.h"
#include "sampling/walks.h"

namespace replaybank::bindings {
namespace {

// What a Python `Ring` holds now. The caller has its lock.
class Held {
public:
    explicit Held(nb::handle ring)
        : owner_(member<"index">(ring)),
          marks_(member<"flags">(owner_)),
          links_(member<"links">(owner_)),
          back_links_(member<"back_links">(owner_)) {
        const Index count = whole_member<"count">(ring);
        const Index oldest = std::max<Index>(count - whole_member<"most_held">(ring), 0);
        expect(marks_.count() > 0 && count - oldest <= marks_.count(), "The marks do not match the ring.");
        chain = {marks_,
                 links_of(links_, marks_.count()),
                 links_of(back_links_, marks_.count()),
                 whole_member<"n_envs">(owner_),
                 oldest,
                 count,
                 Slots(marks_.count(), count)};
    }

    Chain chain{};

private:
    nb::object owner_;
    Array<const Byte> marks_;
    nb::object links_;
    nb::object back_links_;
};

const BitGenerator& bits_of(nb::handle bit_generator) {
    void* bits = PyCapsule_GetPointer(member<"capsule">(bit_generator).ptr(), "BitGenerator");
    if (bits == nullptr) {
        throw nb::python_error();
    }
    return *static_cast<const BitGenerator*>(bits);
}

template <auto DRAW>
nb::object integers(nb::handle bit_generator, Index low, Index high, Index size) {
    expect(high > low && high - low <= Index{1} << 31, "There is nothing to draw from, or too much.");
    const BitGenerator& bits = bits_of(bit_generator);
    const auto drawn = Array<Index>::empty({size});
    for (Index& each : drawn) {
        each = low + DRAW(bits, high - low);
    }
    return drawn.array.object;
}

// The transitions in SB3's rows and environments; negative where none has been written. Rows may count from
// the end. With one environment, `envs` may be empty.
nb::object numbers_at(nb::handle given_rows, nb::handle given_envs, Index n_envs, Index capacity,
                      Index count) {
    const Array<const Index> rows(given_rows);
    const Array<const Index> envs(given_envs);
    expect(n_envs > 0 && capacity >= n_envs && (envs.count() == 0 || envs.size() == rows.size()),
           "The rows do not match the environments.");
    const Index most = capacity / n_envs;
    const Index written = count % capacity;
    const auto numbers = Array<Index>::empty({rows.count()});
    for (Index at = 0; at < rows.count(); ++at) {
        if (rows[at] < -most || rows[at] >= most) {
            throw std::out_of_range("An index is out of range for a buffer of " + std::to_string(most) +
                                    " rows.");
        }
        const Index slot =
            (rows[at] < 0 ? rows[at] + most : rows[at]) * n_envs + (envs.count() > 0 ? envs[at] : 0);
        numbers[at] = count - written + slot - (slot < written ? 0 : capacity);
    }
    return numbers.array.object;
}

nb::tuple follow(nb::handle given_powers, nb::handle ring, nb::handle given_numbers, Byte stops,
                 nb::handle given_limits) {
    const Held held(ring);
    const Array<const Index> numbers(given_numbers);
    const Array<const float> powers(given_powers);
    const Array<const Index> limits(given_limits);
    const nb::object rewards = member<"array">(member<"rewards">(ring));
    const Index size = numbers.count();
    const n_step::Rule rule{powers.count() - 1, stops, limits, powers};
    expect(rule.steps > 0 && (limits.count() == 0 || limits.count() == size) &&
               static_cast<Index>(nb::len(rewards)) >= std::ssize(held.chain.marks),
           "The sums do not match the ring.");
    const auto places = Array<Index>::empty({size, 2});
    const auto slots = Array<Index>::empty({size});
    const auto taken = Array<float>::empty({size, rule.steps});
    const auto terminal = Array<float>::empty({size, 1});
    const auto discounts = Array<float>::empty({size, 1});
    const auto endings = Array<Byte>::empty({size});
    const auto run = [&]<class Reward>(const Array<const Reward>& values) {
        without_gil(CACHE_LINE * taken.count(), [&] {
            n_step::follow<Reward>(held.chain, values, numbers, rule,
                                   {places, slots, taken, terminal, discounts, endings});
        });
    };
    if (AnyArray(rewards).type().size == 1) {
        run(Array<const std::int8_t>(rewards));
    } else {
        run(Array<const float>(rewards));
    }
    return nb::make_tuple(places.array.object, slots.array.object, taken.array.object, terminal.array.object,
                          discounts.array.object, endings.array.object);
}

nb::tuple sum_to_end(nb::handle ring, nb::handle given_numbers, double gamma) {
    const Held held(ring);
    const Array<const Index> numbers(given_numbers);
    const nb::object rewards = member<"array">(member<"rewards">(ring));
    const Array<const float> finals(member<"final_rewards">(member<"index">(ring)));
    const Index capacity = std::ssize(held.chain.marks);
    expect(static_cast<Index>(nb::len(rewards)) >= capacity &&
               (finals.count() == 0 || finals.count() >= capacity),
           "The rewards do not match the ring.");
    const auto sums = Array<double>::empty({numbers.count()});
    const auto lasts = Array<Index>::empty({numbers.count()});
    Index walked = 0;
    const auto run = [&]<class Reward>(const Array<const Reward>& values) {
        without_gil([&] {
            walked = n_step::sum_to_end<Reward>(held.chain, values, finals, numbers, gamma, {sums, lasts});
        });
    };
    if (AnyArray(rewards).type().size == 1) {
        run(Array<const std::int8_t>(rewards));
    } else {
        run(Array<const float>(rewards));
    }
    return nb::make_tuple(sums.array.object, lasts.array.object, walked);
}

// A `Batch`'s `terminated`, `truncated` and `discount`, and weights of 1, or 0 for a dead end.
nb::list outcomes(nb::handle given_endings, nb::handle given_discounts) {
    const Array<const Byte> endings(given_endings);
    const Array<const float> powers(given_discounts);
    expect(endings.size() == powers.size(), "The discounts do not match the endings.");
    const auto terminated = Array<bool>::empty({endings.count()});
    const auto truncated = Array<bool>::empty({endings.count()});
    const auto discounts = Array<float>::empty({endings.count()});
    const auto weights = Array<float>::empty({endings.count()});
    for (Index at = 0; at < endings.count(); ++at) {
        terminated[at] = (endings[at] & TERMINATED) != 0;
        truncated[at] = (endings[at] & (ENDS & ~TERMINATED)) != 0;
        discounts[at] = (endings[at] & (TERMINATED | NO_FINAL)) != 0 ? 0 : powers[at];
        weights[at] = is_dead_end(endings[at]) ? 0 : 1;
    }
    return as_list(std::array{terminated.array, truncated.array, discounts.array, weights.array});
}

nb::tuple spread(nb::handle ring, nb::handle given_numbers, nb::handle given_offsets, Index observed,
                 bool pads_with_zeros) {
    const Held held(ring);
    const Array<const Index> numbers(given_numbers);
    const Array<const walks::Offset, Index> offsets(given_offsets);
    const Index size = numbers.count() * offsets.count();
    expect(observed >= 0 && observed <= offsets.count(), "There are not so many offsets.");
    const auto found = Array<Index>::empty({size});
    const auto slots = Array<Index>::empty({size});
    const auto masks = Array<bool>::empty({size});
    const auto is_terminal = Array<bool>::empty({numbers.count(), observed});
    without_gil(CACHE_LINE * size, [&] {
        walks::spread(held.chain, numbers, offsets, pads_with_zeros, {found, slots, masks, is_terminal});
    });
    return nb::make_tuple(found.array.object, slots.array.object, masks.array.object,
                          is_terminal.array.object);
}

nb::object episode_starts(nb::handle ring, nb::handle given_numbers) {
    const Held held(ring);
    const Array<const Index> numbers(given_numbers);
    const auto found = Array<Index>::empty({2, numbers.count()});
    without_gil(
        [&] { walks::locate(held.chain, numbers, found.first(numbers.size()), found.last(numbers.size())); });
    return found.array.object;
}

nb::object futures(nb::handle ring, nb::handle given_numbers, nb::handle given_steps) {
    const Held held(ring);
    const Array<const Index> numbers(given_numbers);
    const Array<const Index> steps(given_steps);
    expect(numbers.size() == steps.size(), "The steps do not match the transitions.");
    const auto found = Array<Index>::empty({numbers.count()});
    without_gil([&] {
        for (Index at = 0; at < numbers.count(); ++at) {
            found[at] = walks::wrapped_future(held.chain, numbers[at], steps[at]);
        }
    });
    return found.array.object;
}

Index fill_sequences(nb::handle ring, nb::handle given_starts, bool crosses, nb::handle given_members,
                     nb::handle given_steps) {
    const Held held(ring);
    const Array<const Index> starts(given_starts);
    const Array<const Index> members(given_members);
    const Array<Index> steps(given_steps);
    const Index length = steps.array.length(1);
    expect(length > 0 && starts.count() <= steps.array.length(0), "There are more starts than rows.");
    Index filled = 0;
    without_gil(CACHE_LINE * steps.count(),
                [&] { filled = walks::sequences(held.chain, {crosses, members}, starts, length, steps); });
    return filled;
}

nb::object sequence_room(nb::handle ring, bool crosses, nb::handle given_members) {
    const Held held(ring);
    const Array<const Index> members(given_members);
    const auto room = Array<std::uint32_t>::empty({2 * (held.chain.count - held.chain.oldest)});
    without_gil([&] { walks::sequence_room(held.chain, {crosses, members}, room); });
    return room.array.object;
}

nb::object episode_spans(nb::handle ring, Index oldest) {
    Held held(ring);
    held.chain.oldest = std::clamp(oldest, held.chain.oldest, held.chain.count);
    std::vector<walks::Span> spans;
    without_gil([&] { spans = walks::episodes(held.chain); });
    return as_array(spans);
}

nb::object span_numbers(nb::handle ring, nb::handle given_firsts, nb::handle given_lengths) {
    const Held held(ring);
    const Array<const Index> firsts(given_firsts);
    const Array<const Index> lengths(given_lengths);
    expect(firsts.size() == lengths.size() && all_below(lengths, Index{1} << 32), "The spans are not valid.");
    const auto numbers = Array<Index>::empty({std::accumulate(lengths.begin(), lengths.end(), Index{0})});
    without_gil(CACHE_LINE * numbers.count(), [&] {
        Index at = 0;
        for (Index span = 0; span < firsts.count(); ++span) {
            walks::stream_from(held.chain, firsts[span], numbers.subspan(at, lengths[span]));
            at += lengths[span];
        }
    });
    return numbers.array.object;
}

void fill_streams(nb::handle given_links, Index oldest, nb::handle given_streams) {
    const Array<std::uint32_t> streams(given_streams);
    const auto capacity = static_cast<Index>(nb::len(given_links));
    const Links links = links_of(given_links, capacity);
    expect(capacity > 0 && oldest >= 0, "There are no links.");
    without_gil([&] { walks::fill_streams(links, capacity, oldest, streams); });
}

struct Tree : SumTree {
    Array<float> leaves;
    Array<Node, double> nodes;

    explicit Tree(Index capacity)
        : Tree(capacity, Array<float>::zeros({leaves_for(capacity)}),
               Array<Node, double>::zeros({nodes_for(capacity), 3})) {}

    Tree(Index capacity, const Array<float>& leaves, const Array<Node, double>& nodes)
        : SumTree(capacity, leaves, nodes), leaves(leaves), nodes(nodes) {}

    nb::object weights(std::span<const Index> slots, double beta, bool within_batch) const {
        const auto found = Array<float>::empty({std::ssize(slots)});
        weigh(slots, beta, within_batch, found);
        return found.array.object;
    }
};

// Gives transitions and their weights. `count` is the number that have ever been added.
nb::tuple draw_by_priority(const Tree& tree, nb::handle bit_generator, Index size, double beta,
                           bool within_batch, Index count) {
    const BitGenerator& bits = bits_of(bit_generator);
    const auto numbers = Array<Index>::empty({size});
    std::vector<double> noise(size);
    std::generate(noise.begin(), noise.end(), [&] { return bits.next_double(bits.state); });
    without_gil(CACHE_LINE * size, [&] { tree.draw(noise, numbers); });
    const nb::object weights = tree.weights(numbers, beta, within_batch);
    for (Index& slot : numbers) {
        slot = count - 1 - modulo(count - 1 - slot, tree.capacity());
    }
    return nb::make_tuple(numbers.array.object, weights);
}

void bind_tree(nb::module_& module) {
    module.attr("LOWEST_PRIORITY") = SumTree::LOWEST;
    module.attr("HIGHEST_PRIORITY") = SumTree::HIGHEST;
    nb::class_<SumTree>(module, "BareSumTree").def_prop_ro("most", &SumTree::most);
    nb::class_<Tree, SumTree>(module, "SumTree")
        .def(nb::init<Index>())
        .def_prop_ro("leaves", [](const Tree& tree) { return tree.leaves.array.object; })
        .def_prop_ro("nbytes",
                     [](const Tree& tree) { return tree.leaves.size_bytes() + tree.nodes.size_bytes(); })
        .def(
            "refresh_first",
            [](Tree& tree, Index count) {
                without_gil([&] { tree.refresh_range(0, std::clamp<Index>(count, 1, tree.capacity()) - 1); });
            })
        .def("refresh",
             [](Tree& tree, nb::handle numbers) { tree.refresh_numbers(Array<const Index>(numbers)); })
        .def("update",
             [](Tree& tree, nb::handle given_numbers, nb::handle given_priorities, Index oldest,
                double alpha) {
                 const Array<const Index> numbers(given_numbers);
                 const Array<const double> priorities(given_priorities);
                 expect(numbers.size() == priorities.size() && oldest >= 0,
                        "The priorities do not match the numbers.");
                 return tree.update(numbers, priorities, oldest, alpha);
             })
        .def("draw", draw_by_priority)
        .def("weights", [](const Tree& tree, nb::handle given, double beta, bool within_batch) {
            const Array<const Index> slots(given);
            expect(all_below(slots, tree.capacity()), "A slot lies outside the tree.");
            return tree.weights(slots, beta, within_batch);
        });
}

}  // namespace

void bind_sampling(nb::module_& module) {
    module.def("integers", integers<draw_below>);
    module.def("randint", integers<draw_below_as_randint>);
    module.def("numbers_at", numbers_at);
    module.def("follow", follow);
    module.def("sum_to_end", sum_to_end);
    module.def("outcomes", outcomes);
    module.def("spread", spread);
    module.def("episode_starts", episode_starts);
    module.def("futures", futures);
    module.def("fill_sequences", fill_sequences);
    module.def("sequence_room", sequence_room);
    module.def("episode_spans", episode_spans);
    module.def("span_numbers", span_numbers);
    module.def("fill_streams", fill_streams);
    bind_tree(module);
}

}  // namespace replaybank::bindings
