"""A bank in which every value is a function of its transition's id. As a script, it writes without end."""

import itertools
import sys

import numpy as np
from gymnasium import spaces

from replaybank import Bank

EPISODE, VERSIONS = 10, 8


def picture(number):
    return ((np.arange(576).reshape(24, 24) // 7 + np.asarray(number)[..., None, None]) % 251).astype(
        np.uint8
    )


def rows(ids, width, version=0):
    return np.repeat(np.float64(ids)[..., None] + version % VERSIONS / VERSIONS, width, -1)


def new(directory=None, capacity=300, width=80, **options):
    fields = {
        "large": spaces.Box(0, np.inf, (width,), np.float64),
        "small": spaces.Box(0, np.inf, (1,), np.float64),
    }
    space = spaces.Box(0, 255, (24, 24), np.uint8)
    return Bank(capacity, space, spaces.Discrete(5), fields=fields, directory=directory, **options)


def add(bank, steps):
    first, (width,) = int(bank.ids[-1]) + 1 if len(bank) else 0, bank.fields["large"].shape
    for n in range(first, first + steps):
        fields = {"large": rows(n, width), "small": rows(n, 1)}
        bank.add(picture(n), n % 5, n, picture(n + 1), n % EPISODE == EPISODE - 1, False, **fields)
    return bank


def update(bank, ids, version):
    bank.update(ids, large=rows(ids, *bank.fields["large"].shape, version), small=rows(ids, 1, version))


def check(steps, obs=None):
    """The reward names the transition, since a copy has other ids."""
    real = steps.id >= 0
    number, obs = steps.reward[real].astype(int), steps.obs if obs is None else obs
    assert (obs[real] == picture(number)).all() and (steps.action[real] == number % 5).all()
    for values in steps.fields.values():
        assert (values[real].astype(int) == number[:, None]).all() and not np.ptp(values, axis=-1).any()


def check_episode(episode):
    check(episode, episode.obs[:-1])


def check_bank(bank):
    check(bank.get(bank.ids))


if __name__ == "__main__":
    writer = new(sys.argv[1], width=int(sys.argv[2]), prioritized=True)
    for turn in itertools.count():
        add(writer, 25 if turn else 300)
        update(writer, writer.ids[turn % 3 :: 3], turn)
        writer.flush()
        if not turn:
            print(flush=True)
