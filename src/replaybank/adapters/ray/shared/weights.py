"""Importance weights on one scale across the shards.

Each of K learners draws as many rows, and shard s draws a transition of mass m with the chance m / M_s. One
bank would draw it with the chance m / M. So its weight is multiplied by the shard's share, K * M_s / M.

A bank's weight is (m / reference) ** -beta. Under "buffer" the reference is the least mass of all the shards.
Under "batch" it would be the least of the batch, which differs between learners, so the mean mass stands in.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from replaybank.bank.owners.sharing import Totals

# What a sampler draws among: whether it draws episodes, and its `newest` or 0. The hub sees plain tuples.
Pool = tuple[bool, int]
Reported = Mapping[Pool, tuple[int, float, float]]
EVERYTHING: Pool = False, 0


def _estimate(reported: Reported, pool: Pool, own: Reported) -> Totals:
    """For a shard whose learner has not drawn among this pool lately."""
    whole = Totals(*reported[EVERYTHING])
    of_episodes, newest = pool
    size = min(whole.size, newest or whole.size)
    if of_episodes:
        own_size = min(own[EVERYTHING][0], newest or own[EVERYTHING][0])
        return Totals(size, size * own[pool][1] / max(own_size, 1), 1.0)
    return Totals(size, whole.mass * size / whole.size, whole.least_mass)


class Others(NamedTuple):
    """The sums over the other shards that hold anything, as they last reported."""

    shards: int
    size: int
    mass: float
    least_mass: float

    @classmethod
    def of(cls, reports: Sequence[Reported], pool: Pool, own: Reported) -> "Others":
        totals = [
            Totals(*each[pool]) if pool in each else _estimate(each, pool, own)
            for each in reports
            if each[EVERYTHING][0]
        ]
        return cls(
            len(totals),
            sum(each.size for each in totals),
            sum(each.mass for each in totals),
            min((each.least_mass for each in totals), default=float("inf")),
        )

    def share(self, own: Totals) -> float:
        return (self.shards + 1) * own.mass / (own.mass + self.mass)

    def factor(self, own: Totals, beta: float, within_batch: bool) -> float:
        """For the weights that a prioritized shard gives under "buffer"."""
        mean_mass = (own.mass + self.mass) / (own.size + self.size)
        reference = mean_mass if within_batch else min(own.least_mass, self.least_mass)
        return self.share(own) * (reference / own.least_mass) ** beta


class Scale(NamedTuple):
    """The totals of one exchange with the hub. `others` gains each pool that is asked for."""

    own: dict[Pool, tuple[int, float, float]]
    reports: Sequence[Reported]  # of the other shards
    others: dict[Pool, Others]

    def others_in(self, pool: Pool) -> Others:
        if pool not in self.others:
            self.others[pool] = Others.of(self.reports, pool, self.own)
        return self.others[pool]
