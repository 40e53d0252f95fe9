"""What `meta` takes, what `Episode.meta` allows, and what many of them cost."""

import copy
import json
import operator
import pickle

import numpy as np
import pytest
from gymnasium import spaces

from replaybank import Bank
from tests.interrupts import count_lines

TWO = spaces.Discrete(2)


def add(bank, meta):
    bank.add_episode([0, 0], [0], [0], terminated=True, meta=meta)
    return bank


@pytest.mark.parametrize(
    ("given", "taken"),
    [
        *[(kind(7), 7) for kind in (np.int8, np.uint16, np.int32, np.int64, np.array)],
        *[(kind(0.5), 0.5) for kind in (np.float16, np.float32, np.float64, np.longdouble)],
        (np.uint64(2**64 - 1), 2**64 - 1),
        (np.float32(0.1), 0.10000000149011612),
        (np.True_, True),
        (np.str_("pick"), "pick"),
    ],
)
def test_numpy_scalars_are_taken_as_pythons(given, taken):
    bank = add(Bank(9, TWO, TWO), {"seed": given, np.str_("inner"): [{"seed": given}]})
    assert repr(bank.episodes[0].meta) == repr({"seed": taken, "inner": [{"seed": taken}]})


@pytest.mark.parametrize(
    "value", [np.float32("nan"), np.complex64(1), np.timedelta64(1, "ns"), np.zeros(1), {np.int64(1): 1}]
)
def test_what_would_not_come_back_is_refused(value):
    with pytest.raises(ValueError, match="meta must"):
        add(Bank(9, TWO, TWO), {"value": value})


def test_a_change_to_an_episodes_meta_is_refused():
    given = {"task": {"tags": ["a", "b"]}}
    bank = add(Bank(9, TWO, TWO), given)
    for meta in (bank.episodes[0].meta, pickle.loads(pickle.dumps(bank.episodes[0])).meta):
        tags = meta["task"]["tags"]
        for change, *arguments in [
            (operator.setitem, meta, "success", True),
            (operator.setitem, meta["task"], "success", True),
            (operator.delitem, meta, "task"),
            (operator.ior, meta, {"success": True}),
            (meta.update, {"success": True}),
            (meta.setdefault, "success", True),
            (meta.pop, "task"),
            (tags.append, "c"),
            (tags.sort,),
            (operator.iadd, tags, ["c"]),
            (operator.setitem, tags, 0, "c"),
        ]:
            with pytest.raises(TypeError, match="read-only"):
                change(*arguments)
        assert meta == json.loads(json.dumps(meta)) == given
        own = copy.deepcopy(meta)
        own["task"]["tags"].append("c")
        assert add(bank, meta | {"success": True}).episodes[-1].meta == given | {"success": True}
    with pytest.raises(TypeError, match="read-only"):
        add(bank, None).episodes[-1].meta["success"] = True


def test_an_episode_costs_the_same_however_many_metas_are_held():
    bank, meta = Bank(9999, TWO, TWO), {"text": "x" * 8000}

    def add_some():
        for _ in range(64):
            add(bank, meta)

    costs = [count_lines(add_some) for _ in range(20)]
    assert costs[-1] == costs[1]
