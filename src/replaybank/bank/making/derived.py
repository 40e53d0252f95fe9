"""The banks that `copy`, `select` and `concatenate` make."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from replaybank.bank import arguments, keywords
from replaybank.bank.bookkeeping.known_recorders import KnownRecorder
from replaybank.bank.episode import Episode, Episodes
from replaybank.bank.making import copying
from replaybank.bank.ring import Ring
from replaybank.bank.scope import Picked, Scope, Subset
from replaybank.bank.writing import handover
from replaybank.schema import action_scales
from replaybank.schema.schema import DISABLED, MAX_TRANSITIONS, Schema

_OPTIONS = tuple(keywords.ForCopy.__annotations__)


class Recipe(NamedTuple):
    schema: Schema
    options: dict[str, Any]  # the other arguments of `Bank`
    fill: Callable[[Ring], None]


def _capacity(source: Ring) -> int | None:
    return None if source.schema.grows else max(source.most_held, source.schema.n_envs)


def _like(
    source: Ring, capacity: int | None, options: Mapping[str, Any], fill: Callable[[Ring], None]
) -> Recipe:
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise TypeError(f"A new bank made from another takes the options {_OPTIONS}, not {unknown[0]!r}.")
    old = source.schema
    priorities = source.priorities
    n_envs = options.get("n_envs", old.n_envs if old.is_vector else None)
    mode = old.autoreset if (n_envs is not None) == old.is_vector else DISABLED
    given = {
        "prioritized": priorities is not None,
        "alpha": priorities.alpha if priorities else 0.6,
        "gamma": source.gamma,
        "threads": source.asked_threads,
        "directory": None,
        "seed": None if "seed" in options else source.draws.seed_for_copy(),
    } | dict(options)
    spaces = old.observation_space, old.action_space
    sizes = given.pop("capacity", capacity), *spaces, n_envs, given.pop("autoreset", mode), old.fields
    given.pop("n_envs", None)
    schema = arguments.schema(*sizes, old.reward_space)

    def fill_and_seal(target: Ring) -> None:
        target.action_scale = action_scales.as_given(source.action_scale)
        fill(target)
        target.seal()  # so that the next add looks up each environment's last observation

    return Recipe(schema, given, fill_and_seal)


class _Standing(NamedTuple):
    """Where a source's writers stood. They may go on with the new bank."""

    transitions: int  # ever added
    recorders: dict[str, KnownRecorder]
    handovers: list[handover.Handover]  # none, unless the new bank takes the same environments


def _standing(source: Ring, target: Ring) -> _Standing:
    ours = target.schema
    theirs = source.schema
    is_alike = (ours.n_envs, ours.autoreset) == (theirs.n_envs, theirs.autoreset)
    with source.writing, source.lock:
        handovers = [handover.of(source)] if is_alike else []
        return _Standing(source.count, source.index.recorders.copy(), handovers)


def _keep_discounts(target: Ring, sources: Sequence[Ring]) -> None:
    if any(source.schema.has_discounts for source in sources):
        with target.writing:
            target.keep_discounts()


def _fill_end_to_end(target: Ring, sources: Sequence[Ring], routes: Sequence[copying.Route]) -> None:
    _keep_discounts(target, sources)
    standings = [_standing(source, target) for source in sources]
    handover.give([each for standing in standings for each in standing.handovers], target)
    for source, route in zip(sources, routes, strict=True):
        if 0 in target.index.resetting:  # its next step must not be held against another episode's end
            route = route._replace(streams=np.full(len(route.numbers), target.schema.n_envs))
        copying.transfer(source, route, target)
    for standing in standings:
        target.index.learn_of(standing.recorders, standing.transitions)


def _fill_as_played(target: Ring, source: Ring) -> None:
    _keep_discounts(target, [source])
    own = target.schema.n_envs + 1
    with source.writing, source.lock:
        route = copying.as_played(source, target.schema.held)
        standing = _standing(source, target)
        running = source.index.running.copy()
    streams = target.index
    streams.running[:own] = running[:own]  # which counts where nothing of a stream is copied
    streams.learn_of(standing.recorders, standing.transitions - len(route.numbers))
    # The target numbers the recorders' streams in its own way. Forgotten ones come last, and stay apart.
    places = np.arange(max(int(route.streams.max(initial=0)) + 1, len(running)))
    is_known = np.arange(len(places)) < own
    for name, known in standing.recorders.items():
        places[known.span] = np.arange(known.streams) + streams.recorders[name].first
        is_known[known.span] = True
    unknown = int(np.count_nonzero(~is_known))
    places[~is_known] = streams.add_streams(unknown) + np.arange(unknown)
    copying.transfer(source, route._replace(streams=places[route.streams]), target)
    handover.give(standing.handovers, target)


def copy(source: Ring, scope: Scope, options: Mapping[str, Any]) -> Recipe:
    def fill(target: Ring) -> None:
        capacity = target.schema.held
        if target.schema.n_envs == source.schema.n_envs and not isinstance(scope, Subset):
            return _fill_as_played(target, source)
        with source.lock:
            most = source.count if isinstance(scope, Subset) else capacity
            firsts, lengths = copying.newest_spans(source, most)
            if isinstance(scope, Picked):
                route = copying.end_to_end(source, firsts, lengths)
                route = copying.only(route, scope.has(source, route.numbers + source.base))
            else:
                inside = scope.has(source, firsts + source.base)
                route = copying.end_to_end(source, firsts[inside], lengths[inside])
        _fill_end_to_end(target, [source], [route.last(capacity)])

    return _like(source, _capacity(source), options, fill)


def select(source: Ring, scope: Scope, keep: Callable[[Episode], Any], options: Mapping[str, Any]) -> Recipe:
    if not callable(keep):
        raise TypeError(
            "select takes a function of an episode, such as lambda episode: episode.total_reward > 0."
        )
    among = Episodes.inside(source, scope)
    kept = [(episode.id[0] - source.base, len(episode)) for episode in among if keep(episode)]
    firsts, lengths = np.array(kept, np.int64).reshape(-1, 2).T

    def fill(target: Ring) -> None:
        _fill_end_to_end(target, [source], [copying.end_to_end(source, firsts, lengths)])

    return _like(source, _capacity(source), options, fill)


def concatenate(sources: Sequence[Ring], options: Mapping[str, Any]) -> Recipe:
    copying.refuse_differences(sources, "concatenate")

    def fill(target: Ring) -> None:
        # What later banks would push out is never copied, since its frames would outlast it.
        room = target.schema.held
        routes: list[copying.Route] = []
        for source in reversed(sources):
            spans = copying.newest_spans(source, target.schema.held)
            routes.append(copying.end_to_end(source, *spans).last(room))
            room -= len(routes[-1].numbers)
        _fill_end_to_end(target, sources, routes[::-1])

    total = min(sum(each.schema.capacity for each in sources), MAX_TRANSITIONS)
    return _like(sources[0], None if any(each.schema.grows for each in sources) else total, options, fill)
