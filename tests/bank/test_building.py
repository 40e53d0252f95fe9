"""`Bank.from_episodes` and `Bank.from_arrays`."""

from itertools import pairwise

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_array_equal

from replaybank import Bank


def episode(steps, **changes):
    obs = {"image": np.ones((steps + 1, 8, 8), np.uint8), "at": np.arange(steps + 1.0, dtype=">f4")}
    return {"obs": obs, "action": np.arange(steps), "reward": np.ones(steps), "terminated": True} | changes


def test_spaces_and_fields_are_those_of_the_first_episode():
    episodes = (episode(steps, good=np.ones(steps, bool), meta={"steps": steps}) for steps in (2, 3))
    bank = Bank.from_episodes(episodes, action_space=spaces.Discrete(3), gamma=0.5)
    assert bank.observation_space["image"] == spaces.Box(0, 255, (8, 8), np.uint8)
    assert (bank.action_space, bank.capacity, bank.gamma) == (spaces.Discrete(3), None, 0.5)
    assert bank.fields["good"].dtype == bool and bank.episodes[1].meta == {"steps": 3}
    assert_array_equal(bank.episodes[1].obs[:]["at"], range(4))


@pytest.mark.parametrize(
    ("episodes", "message"),
    [
        ([], "no episodes"),
        (episode(2), "iterable of dicts"),
        ([{"obs": [0, 1]}], "has no .'action'"),
        ([episode(2), episode(2, action=[0.5, 1])], "episode 1. action"),
        ([episode(4), episode(4)], "capacity, 6"),
    ],
)
def test_bad_episodes_leave_no_bank(tmp_path, episodes, message):
    with pytest.raises(ValueError, match=message):
        Bank.from_episodes(episodes, capacity=6, directory=tmp_path / "bank")
    assert not (tmp_path / "bank").exists()


class Chunked:
    """An array that can only be sliced, and notes where."""

    chunks = (7,)

    def __init__(self, array):
        self.array = array
        self.shape = array.shape
        self.dtype = array.dtype
        self.slices = []

    def __getitem__(self, rows):
        self.slices.append((rows.start, rows.stop))
        return self.array[rows]


@pytest.mark.parametrize("has_next_obs", [True, False])
@pytest.mark.parametrize("seed", range(4))
def test_episodes_end_where_a_plain_loop_ends_them(monkeypatch, seed, has_next_obs):
    monkeypatch.setattr("replaybank.bank.making.flat._READ_BYTES", 1)
    monkeypatch.setattr("replaybank.bank.making.flat._COMPARE_BYTES", 16 * (seed + 1))
    terminated, truncated, listed, jumps = np.random.default_rng(seed).random((4, 200)) < 0.04
    rows = np.arange(200)
    obs = np.stack([rows, np.full(200, np.nan)], 1)
    next_obs = obs + 1 + jumps[:, None] / 2
    source = Chunked(obs)
    bank = Bank.from_arrays(
        {"state": source},
        rows,
        rows[:, None] / 2,
        next_obs={"state": next_obs} if has_next_obs else None,
        terminated=terminated.astype(float),
        truncated=truncated[:, None],
        episode_ends=rows[listed] + 1,
        fields={"label": -rows},
    )
    ends = [
        t + 1 for t in range(199) if terminated[t] or truncated[t] or listed[t] or (has_next_obs and jumps[t])
    ]
    for each, (start, stop) in zip(bank.episodes, pairwise([0, *ends, 200]), strict=True):
        assert_array_equal(each.obs[:]["state"], [*obs[start:stop], *[next_obs[stop - 1]] * has_next_obs])
        assert_array_equal([each.action, 2 * each.reward, -each.fields["label"]], [rows[start:stop]] * 3)
        assert (each.terminated, each.has_final_obs) == (terminated[stop - 1], has_next_obs)
    assert len(source.slices) > 5
    assert all(first[1] == second[0] and not second[0] % 7 for first, second in pairwise(source.slices))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"action": np.zeros(5)}, "action has 5 rows, but needs 6"),
        ({"terminated": np.zeros((6, 2))}, "one number in each row"),
        ({"terminated": [0, 0, 0.5, 0, 0, 0]}, "row 2 has 0.5"),
        ({"episode_ends": [4, 2]}, "episode_ends"),
        ({"episode_ends": [7]}, "episode_ends"),
        ({"next_obs": np.zeros((6, 3))}, "next_obs has shape"),
        ({"next_obs": {"state": np.zeros((6, 2))}}, "same keys"),
        ({"fields": {"reward": np.zeros(6)}}, "cannot be called 'reward'"),
        ({"obs": np.zeros((0, 2))}, "no observations"),
    ],
)
def test_bad_arrays(changes, message):
    with pytest.raises(ValueError, match=message):
        Bank.from_arrays(**{"obs": np.zeros((6, 2)), "action": np.zeros(6)} | changes)
