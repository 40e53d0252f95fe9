// Drawing transitions, and following them along their episodes.
#include <array>
#include <numeric>
#include <stdexcept>
#include <string>

#include "bindings/links.h"
#include "sampling/discounted.h"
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
        : owner_(slot<"index">(ring)),
          marks_(slot<"flags">(owner_)),
          links_(slot<"links">(owner_)),
          back_links_(slot<"back_links">(owner_)) {
        const Index count = whole_slot<"count">(ring);
        const Index oldest = std::max<Index>(count - whole_slot<"most_held">(ring), 0);
        expect(marks_.count() > 0 && count - oldest <= marks_.count(), "The marks do not match the ring.");
        chain = {marks_,
                 links_of(links_, marks_.count()),
                 links_of(back_links_, marks_.count()),
                 whole_slot<"n_envs">(owner_),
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
    DRAW(bits, high - low, drawn);
    for (Index& each : drawn) {
        each += low;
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
    const nb::object rewards = member<"array">(slot<"rewards">(ring));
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
    const nb::object rewards = member<"array">(slot<"rewards">(ring));
    const Array<const float> finals(slot<"final_rewards">(slot<"index">(ring)));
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

nb::tuple as_tuple(const discounted::Paths& paths) {
    return nb::make_tuple(as_array(paths.steps), as_array(paths.ends), as_array(paths.joins));
}

nb::tuple paths_ahead(nb::handle ring, nb::handle given_numbers, Index most) {
    const Held held(ring);
    const Array<const Index> numbers(given_numbers);
    discounted::Paths paths;
    without_gil(CACHE_LINE * numbers.count() * most,
                [&] { paths = discounted::ahead(held.chain, numbers, most); });
    return as_tuple(paths);
}

nb::tuple paths_to_end(nb::handle ring, nb::handle given_numbers) {
    const Held held(ring);
    const Array<const Index> numbers(given_numbers);
    discounted::Paths paths;
    without_gil([&] { paths = discounted::to_end(held.chain, numbers); });
    return as_tuple(paths);
}

// Adds to `sums`, which has a row for each path, and gives the paths' discounts in the same shape.
nb::object sum_paths(nb::handle given_ends, nb::handle given_joins, nb::handle given_rewards,
                     nb::handle given_discounts, double gamma, nb::handle given_sums) {
    const Array<const Index> ends(given_ends);
    const Array<const Index> joins(given_joins);
    const Array<const float> rewards(given_rewards);
    const Array<const float> discounts(given_discounts);
    const Array<double> sums(given_sums);
    const Index width = Shape().extend(sums.array.lengths().subspan(1)).count();
    expect(width > 0 && sums.count() == ends.count() * width && joins.size() == ends.size() &&
               all_below(ends, rewards.count() / width + 1) &&
               std::ranges::all_of(joins, [&](Index join) { return join >= NONE && join < ends.count(); }) &&
               (discounts.count() == 0 || discounts.size() == rewards.size()),
           "The values do not match their paths.");
    const auto products = Array<double>::empty(Shape().extend(sums.array.lengths()));
    without_gil(CACHE_LINE * rewards.count(),
                [&] { discounted::sum(ends, joins, {width, rewards, discounts}, gamma, {sums, products}); });
    return products.array.object;
}

// A `Batch`'s `terminated`, `truncated` and `discount`, and weights of 1, or 0 for a dead end. The
// discounts lose their last axis, whose length is 1.
nb::list outcomes(nb::handle given_endings, nb::handle given_discounts) {
    const Array<const Byte> endings(given_endings);
    const Array<const float> powers(given_discounts);
    const auto lengths = powers.array.lengths();
    expect(lengths.size() > 1 && lengths.front() == endings.count() && lengths.back() == 1,
           "The discounts do not match the endings.");
    const Index width = powers.count() / std::max<Index>(endings.count(), 1);
    const auto terminated = Array<bool>::empty({endings.count()});
    const auto truncated = Array<bool>::empty({endings.count()});
    const auto discounts = Array<float>::empty(Shape().extend(lengths.first(lengths.size() - 1)));
    const auto weights = Array<float>::empty({endings.count()});
    for (Index at = 0; at < endings.count(); ++at) {
        terminated[at] = (endings[at] & TERMINATED) != 0;
        truncated[at] = (endings[at] & (ENDS & ~TERMINATED)) != 0;
        for (Index entry = at * width; entry < (at + 1) * width; ++entry) {
            discounts[entry] = (endings[at] & (TERMINATED | NO_FINAL)) != 0 ? 0 : powers[entry];
        }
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

nb::object sequence_room(nb::handle ring, bool crosses, nb::handle given_members, Index oldest) {
    Held held(ring);
    held.chain.oldest = std::clamp(oldest, held.chain.oldest, held.chain.count);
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

nb::object finished_lengths(nb::handle ring, nb::handle given_firsts) {
    const Held held(ring);
    const Array<const Index> firsts(given_firsts);
    const auto lengths = Array<Index>::empty({firsts.count()});
    without_gil([&] {
        std::ranges::transform(firsts, lengths.begin(),
                               [&](Index first) { return walks::finished_length(held.chain, first); });
    });
    return lengths.array.object;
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
    AnyArray given;
    Array<float> leaves;
    Array<Node, double> nodes;

    Tree(Index capacity, double alpha)
        : Tree(capacity, alpha, Array<float>::zeros({leaves_for(capacity)}),
               Array<float>::zeros({leaves_for(capacity)}),
               Array<Node, double>::zeros({nodes_for(capacity), 3})) {}

    Tree(Index capacity, double alpha, const Array<float>& given, const Array<float>& leaves,
         const Array<Node, double>& nodes)
        : SumTree(capacity, alpha, given, leaves, nodes), given(given.array), leaves(leaves), nodes(nodes) {}

    // Widen `given` if these need that.
    void make_room(std::span<const double> priorities) {
        if (given_.holds(priorities)) {
            return;
        }
        const auto wide = Array<double>::zeros({leaves.count()});
        for (Index slot = 0; slot < wide.count(); ++slot) {
            if (leaves[slot] > 0) {  // so that empty slots still take no memory
                wide[slot] = given_.get(slot);
            }
        }
        given_ = {{}, wide};
        given = wide.array;
    }

    // The slots of the `newest` of `count` transitions.
    Run run_of(Index count, Index newest) const {
        expect(newest > 0 && newest <= std::min(count, capacity()) && leaves[(count - 1) % capacity()] > 0,
               "The tree does not hold so many transitions.");
        return {(count - newest) % capacity(), newest};
    }

    nb::object weights(std::span<const Index> slots, double beta, double smallest) const {
        const auto found = Array<float>::empty({std::ssize(slots)});
        weigh(slots, beta, smallest, found);
        return found.array.object;
    }

    double smallest(std::span<const Index> slots, bool within_batch, Index count, Index newest) const {
        return within_batch ? least(slots) : newest > 0 ? least(run_of(count, newest)) : least();
    }
};

// Gives transitions and their weights. `count` is the number that have ever been added. Only the `newest` of
// them are drawn, unless that is 0.
nb::tuple draw_by_priority(const Tree& tree, nb::handle bit_generator, Index size, double beta,
                           bool within_batch, Index count, Index newest) {
    const BitGenerator& bits = bits_of(bit_generator);
    const SumTree::Run run = newest > 0 ? tree.run_of(count, newest) : SumTree::Run{};
    const auto numbers = Array<Index>::empty({size});
    std::vector<double> noise(size);
    std::generate(noise.begin(), noise.end(), [&] { return bits.next_double(bits.state); });
    without_gil(CACHE_LINE * size,
                [&] { newest > 0 ? tree.draw(run, noise, numbers) : tree.draw(noise, numbers); });
    const nb::object weights =
        tree.weights(numbers, beta, tree.smallest(numbers, within_batch, count, newest));
    for (Index& slot : numbers) {
        slot = count - 1 - modulo(count - 1 - slot, tree.capacity());
    }
    return nb::make_tuple(numbers.array.object, weights);
}

// The sum and the least of the masses that `draw_by_priority` draws among.
nb::tuple totals(const Tree& tree, Index count, Index newest) {
    const double sum = newest > 0 ? tree.total(tree.run_of(count, newest)) : tree.total();
    return nb::make_tuple(sum, tree.smallest({}, false, count, newest));
}

// False, with nothing changed, if a priority is out of range.
bool update_priorities(Tree& tree, nb::handle given_numbers, nb::handle given_priorities, Index oldest) {
    const Array<const Index> numbers(given_numbers);
    const Array<const double> priorities(given_priorities);
    expect(numbers.size() == priorities.size() && oldest >= 0, "The priorities do not match the numbers.");
    if (!SumTree::are_in_range(priorities)) {
        return false;
    }
    tree.make_room(priorities);
    tree.update(numbers, priorities, oldest);
    return true;
}

void bind_tree(nb::module_& module) {
    module.attr("HIGHEST_PRIORITY") = SumTree::HIGHEST;
    nb::class_<SumTree>(module, "BareSumTree").def_prop_ro("alpha", &SumTree::alpha);
    nb::class_<Tree, SumTree>(module, "SumTree")
        .def(nb::init<Index, double>())
        .def_prop_ro("given", [](const Tree& tree) { return tree.given.object; })
        .def_prop_ro("leaves", [](const Tree& tree) { return tree.leaves.array.object; })
        .def_prop_ro("nbytes",
                     [](const Tree& tree) {
                         return tree.given.bytes().size() + tree.leaves.size_bytes() +
                                tree.nodes.size_bytes();
                     })
        .def("make_room", [](Tree& tree, nb::handle given) { tree.make_room(Array<const double>(given)); })
        .def("rescale",
             [](Tree& tree, Index count, double alpha) {
                 without_gil([&] { tree.rescale(std::clamp<Index>(count, 0, tree.capacity()), alpha); });
             })
        .def("refresh",
             [](Tree& tree, nb::handle numbers) { tree.refresh_numbers(Array<const Index>(numbers)); })
        .def("update", update_priorities)
        .def("draw", draw_by_priority)
        .def("totals", totals)
        .def("weights", [](const Tree& tree, nb::handle given, double beta, bool within_batch, Index count,
                           Index newest) {
            const Array<const Index> slots(given);
            expect(all_below(slots, tree.capacity()), "A slot lies outside the tree.");
            return tree.weights(slots, beta, tree.smallest(slots, within_batch, count, newest));
        });
}

}  // namespace

void bind_sampling(nb::module_& module) {
    module.def("integers", integers<draw_as_generator>);
    module.def("randint", integers<draw_as_randint>);
    module.def("numbers_at", numbers_at);
    module.def("follow", follow);
    module.def("sum_to_end", sum_to_end);
    module.def("paths_ahead", paths_ahead);
    module.def("paths_to_end", paths_to_end);
    module.def("sum_paths", sum_paths);
    module.def("outcomes", outcomes);
    module.def("spread", spread);
    module.def("episode_starts", episode_starts);
    module.def("futures", futures);
    module.def("fill_sequences", fill_sequences);
    module.def("sequence_room", sequence_room);
    module.def("episode_spans", episode_spans);
    module.def("finished_lengths", finished_lengths);
    module.def("span_numbers", span_numbers);
    module.def("fill_streams", fill_streams);
    bind_tree(module);
}

}  // namespace replaybank::bindings
