// The commit, and the episode index that it keeps.
#include <optional>

#include "bindings/columns.h"
#include "bindings/links.h"
#include "bindings/steps.h"
#include "ring.h"

namespace replaybank::bindings {
namespace {

// The arrays of a Python `EpisodeIndex`.
class Episodes {
public:
    explicit Episodes(nb::handle owner)
        : owner_(owner),
          marks_(slot<"flags">(owner)),
          links_(slot<"links">(owner)),
          back_links_(slot<"back_links">(owner)),
          newest_(slot<"newest">(owner)),
          running_(slot<"running">(owner)),
          index{marks_,   links_of(links_, marks_.count()), links_of(back_links_, marks_.count()), newest_,
                running_, whole_slot<"n_envs">(owner)} {
        expect(marks_.count() > 0 && newest_.size() == running_.size() && index.n_envs > 0,
               "The index is not valid.");
    }

    // Bring the counters of the `EpisodeIndex` up to date.
    void note(const Joined& joined, Index cuts) const {
        if (joined.broken > 0) {
            set_slot<"broken">(owner_, nb::int_(whole_slot<"broken">(owner_) + joined.broken));
        }
        if (cuts > 0) {
            set_slot<"cuts">(owner_, nb::int_(whole_slot<"cuts">(owner_) + cuts));
        }
        if (joined.has_followed) {
            set_slot<"chained">(owner_, nb::bool_(true));
        }
    }

private:
    nb::handle owner_;
    Array<Byte> marks_;
    nb::object links_;
    nb::object back_links_;
    Array<Index> newest_;
    Array<bool> running_;

public:
    EpisodeIndex index;
};

// Gives false, with nothing changed, if values must be converted or the links widened first.
bool commit_steps(nb::handle ring, Index first, nb::handle steps, nb::handle given_follows, bool infers_first,
                  nb::handle given_priorities) {
    const nb::object index = slot<"index">(ring);
    const Episodes episodes(index);
    const auto columns = nb::cast<nb::list>(slot<"columns">(ring));
    const nb::object priorities = slot<"priorities">(ring);
    const nb::object tree = priorities.is_none() ? priorities : member<"tree">(priorities);
    const Array<const Index> streams(item(steps, STREAMS));
    const Array<const Byte> marks(item(steps, FLAGS));
    const Array<const Index> cuts(item(steps, CUTS));
    const Array<const bool> follows(given_follows);
    const Index known_streams = std::ssize(episodes.index.newest);
    expect(marks.size() == streams.size() && follows.size() == streams.size() && first >= 0 &&
               all_below(streams, known_streams) && all_below(cuts, known_streams),
           "The steps do not match their streams.");

    expect(streams.count() == 0 || nb::len(item(steps, COLUMNS)) >= columns.size(),
           "A field was added while these steps were being stored. Add them again, with values for it.");
    std::vector<nb::object> kept;
    std::vector<ColumnValues> writes;
    kept.reserve(columns.size());
    writes.reserve(columns.size());
    for (std::size_t number = 0; number < columns.size() && streams.count() > 0; ++number) {
        const nb::object blocks = member<"blocks">(columns[number]);
        if (blocks.is_none()) {
            continue;  // It is in a file.
        }
        auto& column = nb::cast<Blocks&>(blocks);
        expect(streams.count() <= column.capacity(), "The steps do not fit their column.");
        kept.push_back(
            column.values_of(item(item(steps, COLUMNS), static_cast<Index>(number)), streams.count()));
        if (kept.back().is_none()) {
            return false;
        }
        const Rows rows{first % column.capacity(), streams.count()};
        writes.push_back({&column, AnyArray(kept.back()).bytes().data()});
        column.move_on(rows.first);
        column.make_room(rows, writes.back().values);
    }

    std::optional<Array<const double>> given;
    if (!given_priorities.is_none()) {
        expect(given.emplace(given_priorities).size() == streams.size(),
               "The priorities do not match the steps.");
    }
    const Commit change{
        .steps = {first, streams, marks, follows, infers_first, cuts},
        .columns = writes,
        .priorities = tree.is_none() ? nullptr : nb::cast<SumTree*>(tree),
        .given_priorities = given ? std::span<const double>(*given) : std::span<const double>(),
    };
    if (!has_room(episodes.index, change)) {
        return false;
    }
    episodes.note(commit(episodes.index, change), cuts.count());
    return true;
}

// Whether the steps or the ring have something that Python keeps.
bool has_extras(nb::handle ring, nb::handle steps) {
    return !item(steps, WAITING).is_none() || !item(steps, PRIORITIES).is_none() ||
           !item(steps, RECORDED).is_none() || nb::len(item(steps, CUTS)) > 0 ||
           !slot<"disk">(ring).is_none() || nb::len(slot<"blocks">(slot<"metas">(ring))) > 0;
}

// `Ring._record`.
void record_steps(nb::handle ring, nb::handle first, nb::handle follows, nb::handle given_steps) {
    nb::object steps = nb::borrow(given_steps);
    const bool is_extended = has_extras(ring, steps);
    nb::object terms;
    nb::handle priorities = nb::none();
    bool infers_first = true;
    if (is_extended) {
        terms = call_method<"_before_commit">(ring, first, follows, steps);
        follows = item(terms, 0);
        infers_first = nb::cast<bool>(item(terms, 1));
        priorities = item(terms, 2);
    }
    while (!commit_steps(ring, nb::cast<Index>(first), steps, follows, infers_first, priorities)) {
        steps = call_method<"_with_room">(ring, first, steps);
    }
    if (is_extended) {
        call_method<"_after_commit">(ring, first, steps);
    }
}

// `commit_steps` with no columns, for an index that has room.
void join_steps(nb::handle owner, Index first, nb::handle given_streams, nb::handle given_marks,
                nb::handle given_follows, nb::handle given_cuts) {
    const Episodes episodes(owner);
    const Array<const Index> streams(given_streams);
    const Array<const Byte> marks(given_marks);
    const Array<const bool> follows(given_follows);
    const Array<const Index> cuts(given_cuts);
    const Index known_streams = std::ssize(episodes.index.newest);
    expect(marks.size() == streams.size() && follows.size() == streams.size() && first >= 0 &&
               all_below(streams, known_streams) && all_below(cuts, known_streams),
           "The steps do not match their streams.");
    episodes.note(join(episodes.index, {first, streams, marks, follows, true, cuts}), cuts.count());
}

}  // namespace

void bind_ring(nb::module_& module) {
    module.attr("record_steps") = nb::cpp_function(record_steps, nb::is_method());
    module.def("join_steps", join_steps);
    module.def("link_size_for", [](nb::handle owner, Index first, nb::handle given) {
        const Episodes episodes(owner);
        const Array<const Index> streams(given);
        expect(all_below(streams, std::ssize(episodes.index.newest)), "There is no such stream.");
        return episodes.index.link_size_for(first, streams);
    });
    for (const auto& [name, mark] : {std::pair{"FIRST", FIRST},
                                     {"TERMINATED", TERMINATED},
                                     {"TRUNCATED", TRUNCATED},
                                     {"NO_FINAL", NO_FINAL},
                                     {"CUT", CUT},
                                     {"BROKEN", BROKEN},
                                     {"UNFINISHED", UNFINISHED},
                                     {"DONE", DONE},
                                     {"ENDS", ENDS}}) {
        module.attr(name) = Index{mark};
    }
}

}  // namespace replaybank::bindings
