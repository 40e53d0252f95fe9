"""Between a shard's samplers and its bank: the wait for the rate limit, and the weights' scale."""

import os
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from replaybank._arguments import whole_number
from replaybank.adapters.ray.shared.feed import Feed
from replaybank.bank.owners.sharing import Totals
from replaybank.bank.reading.selection import weighting

_EPISODES = "sample_episodes"
_DEALING = 1 / 6  # of the patience: so long may the rest of the writers take to be dealt


def _scaled(decode: Callable[[], Any], factor: float) -> Any:
    batch = decode()
    weight = batch.weight
    weight *= factor  # in place, except for JAX's arrays
    return batch if weight is batch.weight else batch._replace(weight=weight)


class Gate:
    """The feed stops when the last shard or iterator that has this gate is dropped."""

    def __init__(self, feed: Feed) -> None:
        self.feed = feed
        self.part = feed.part
        self._limit = feed.terms.limit
        self._is_alone = len(feed.status.dealt) == 1
        self._is_first = True
        weakref.finalize(self, feed.stop_soon)

    def draw(
        self,
        read: Callable[..., Any],
        sampler: Callable[..., Any],
        args: tuple[Any, ...],
        options: dict[str, Any],
        timeout: float | None,
    ) -> Callable[[], Any]:
        """As `sharing.Gate` has it. `args` are the batch's size, and for sequences their length."""
        feed = self.feed
        part = self.part
        samples = args[0] if type(args[0]) is int else whole_number("batch_size", args[0], 0)
        if len(args) > 1:
            samples *= whole_number("length", args[1])
        if self._is_first or feed.failure is not None:
            self._wait(samples, timeout)
        while True:
            with part.lock:
                if self._limit.may_sample(part.inserted, feed.sampled, samples):
                    decode = self._weighted(read, sampler, args, options)
                    feed.count(samples)
                    break
            self._wait(samples, timeout)
        return partial(self._counted, decode, samples) if sampler.__name__ == _EPISODES else decode

    def _counted(self, decode: Callable[[], Any], counted: int) -> Any:
        """Only the batch shows how many steps its episodes have."""
        episodes = decode()
        self.feed.count(int(episodes.action_mask.sum()) - counted)
        return episodes

    def _weighted(
        self, read: Callable[..., Any], sampler: Any, args: tuple[Any, ...], options: dict[str, Any]
    ) -> Callable[[], Any]:
        if self._is_alone:
            return read(sampler, *args, **options)
        defaults = sampler.__kwdefaults__
        of_episodes = sampler.__name__ == _EPISODES
        newest = options.get("newest")
        pool = of_episodes, 0 if newest is None else whole_number("newest", newest)
        feed = self.feed
        scale = feed.scale
        if pool not in scale.own:
            scale.own[pool] = feed.totals(pool)
            feed.pools.append(pool)
        # Counting episodes takes a while, so the last count serves.
        own = Totals(*scale.own[pool]) if of_episodes else self.part.totals(pool[1])
        others = scale.others_in(pool)
        if self.part.is_prioritized and not of_episodes:
            beta, within_batch = weighting(
                options.get("beta", defaults["beta"]), options.get("normalize", defaults["normalize"])
            )
            decode = read(sampler, *args, **options | {"normalize": "buffer"})
            factor = others.factor(own, beta, within_batch)
        else:
            decode = read(sampler, *args, **options)
            factor = others.share(own)
        return decode if factor == 1 else partial(_scaled, decode, factor)

    def _wait(self, samples: int, timeout: float | None) -> None:
        feed = self.feed
        if os.getpid() != feed.process:
            raise ValueError("A shard is fed only in the process that opened it. Sample there.")
        if feed.failure is not None and not isinstance(feed.failure, ConnectionError):
            raise feed.failure
        start = last = time.monotonic()
        with feed.changed:
            feed.waiting += 1
            try:
                while not self._limit.may_sample(self.part.inserted, feed.sampled, samples):
                    self._check(last - start, timeout)
                    feed.hurry.set()
                    feed.changed.wait(1 if timeout is None else min(start + timeout - last, 1))
                    now = time.monotonic()
                    feed.waited += now - last
                    last = now
            finally:
                feed.waiting -= 1
        if self._is_first and feed.failure is None:
            feed.report()  # The shards fill at the same time, so the others' sizes are changing fastest now.
        self._is_first = False

    def _check(self, waited: float, timeout: float | None) -> None:
        feed = self.feed
        if feed.failure is not None:
            raise feed.failure
        dealt = feed.status.dealt
        if any(dealt) and not dealt[feed.rank] and waited >= _DEALING * feed.terms.patience:
            self._give_up(ValueError, waited)
        if feed.terms.has_run_out(feed.status.writers, waited):
            self._give_up(ConnectionError, waited)
        if timeout is not None and waited >= timeout:
            self._give_up(TimeoutError, waited)

    def _give_up(self, error: type[Exception], waited: float) -> NoReturn:
        feed = self.feed
        limit = self._limit
        inserted = self.part.inserted
        writers, _, dealt, _ = feed.status
        if inserted < limit.min_size:
            need = f"it holds {inserted:,} transitions, and min_size is {limit.min_size:,}"
        else:
            need = (
                f"it has sampled {feed.sampled:,} transitions, where samples_per_insert asks for "
                f"{limit.samples_due(inserted):,.0f} with a tolerance of {limit.tolerance:,.0f}"
            )
        if not dealt[feed.rank]:
            state = (
                f"It has none: there are fewer writers ({sum(dealt)}) than shards ({len(dealt)}). Call "
                "shared.writer() at least once for each shard"
            )
        elif writers.alive:
            state = f"{writers.alive} of them are running"
        elif writers.gone:
            state = "All of them have died or closed. Start others with shared.writer()"
        else:
            state = "None of them has started. Check that Ray has CPUs to run them on"
        raise error(
            f"The learner of shard {feed.rank} has waited {waited:.1f} s for its writers: {need}. {state}."
        )
