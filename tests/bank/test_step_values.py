"""The values that the core takes as they are give the same bank as those that Python has to convert."""

import pickle
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from replaybank import Bank, CompressedReplayBuffer
from replaybank.bank.writing.forms import StepForm
from replaybank.schema.tree import Tree
from tests.bank.twin import leaves
from tests.interrupts import first_runs, interrupted
from tests.play import assert_same_samples, box

VECTOR, IMAGE = spaces.Box(-np.inf, np.inf, (3,), np.float32), box((1, 24, 24))
ACTIONS = [spaces.Discrete(300, start=-5), spaces.Box(-1, 1, (2,), np.float32)]
REWARDS = [0.0, 1.0, -128.0, 127.0, 1.0, 0.0, -0.0, 128.0, 0.1, 1e35, np.nan, 0.0]  # the first six fit a byte


def steps(space, actions, n_envs, count=60):
    """With ends, unannounced jumps, and arrays that are read-only or strided."""
    rng, lead = np.random.default_rng(0), (n_envs,) if n_envs else ()
    actions.seed(0)
    obs = rng.integers(0, 9, lead + space.shape).astype(space.dtype)
    for step in range(count):
        next_obs = rng.integers(0, 9, obs.shape).astype(space.dtype)
        action = np.array([actions.sample() for _ in range(n_envs or 1)]).reshape(lead + actions.shape)
        reward = np.full(lead, REWARDS[step // 5])
        if step % 13 == 7:
            next_obs, action = (
                np.repeat(next_obs, 2, -1)[..., ::2],
                np.asfortranarray(action).reshape(action.shape),
            )
        next_obs.flags.writeable = step % 17 != 9
        yield obs, action, reward[()], next_obs, np.full(lead, step % 11 == 10)[()], np.zeros(lead, bool)[()]
        obs = next_obs + (step % 9 == 4)


def new_bank(space, actions, n_envs):
    return Bank(24, space, actions, **({"n_envs": n_envs, "autoreset": "disabled"} if n_envs else {}))


def contents(bank):
    batch = bank.get(bank.ids, n_steps=3)
    values = [np.asarray(leaf).tobytes() for part in batch if part is not None for leaf in leaves(part)]
    return values, [len(episode) for episode in bank.episodes]


@pytest.mark.parametrize("n_envs", [None, 3])
@pytest.mark.parametrize("actions", ACTIONS, ids=["discrete", "box"])
@pytest.mark.parametrize("space", [VECTOR, IMAGE], ids=["vector", "image"])
def test_a_bank_holds_the_same_either_way(space, actions, n_envs):
    from_arrays, from_lists = new_bank(space, actions, n_envs), new_bank(space, actions, n_envs)
    for number, step in enumerate(steps(space, actions, n_envs)):
        ids = from_arrays.add(*step)
        np.testing.assert_equal(ids, from_lists.add(*(np.asarray(each).tolist() for each in step)))
        assert contents(from_arrays) == contents(from_lists)
        if number == 40:
            from_arrays = pickle.loads(pickle.dumps(from_arrays))


DTYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "g"]
EDGES = [0, -0.0, 1, -1, 0.5, 0.1, 1e39, np.inf, np.nan, 2**24 + 1, 2**53 + 1]
EDGES += [sign * 2**bits + step for bits in (7, 8, 15, 16, 31, 32) for sign in (1, -1) for step in (-1, 0)]
EDGES += [2**63 - 1, 2**63, -(2**63)]


def outcome(check):
    try:
        array = check()
    except ValueError as error:
        return str(error)
    return array.dtype, array.shape, repr(array.tolist())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [*DTYPES, None])
def test_every_number_is_taken_or_refused_as_python_would(dtype):
    space = spaces.Discrete(300, start=-5) if dtype is None else spaces.Box(0, 1, (), dtype)
    tree = Tree(space, "the space")
    form = StepForm(tree, tree, {}, ())
    arrays = [np.array(edge).astype(given) for edge in EDGES for given in DTYPES]
    for value in [*EDGES, True, *arrays, *(array[()] for array in arrays)]:
        expected = outcome(partial(tree.leaves[0].check, "action", value, ()))
        assert outcome(lambda: form.columns(0, value, {}, ())[1]) == expected, repr(value)  # noqa: B023


@pytest.mark.parametrize("actions", [spaces.Discrete(200), ACTIONS[1]], ids=["discrete", "box"])
@pytest.mark.parametrize("space", [VECTOR, IMAGE], ids=["vector", "image"])
def test_a_buffer_samples_as_sb3s_does(space, actions):
    ours, theirs = (cls(24, space, actions, "cpu", 2) for cls in (CompressedReplayBuffer, ReplayBuffer))
    for number, (obs, action, reward, next_obs, done, _) in enumerate(steps(space, actions, 2)):
        if number == 32 and not actions.shape:
            action = action - 1000  # SB3 stores it
        for buffer in (ours, theirs):
            buffer.add(obs, next_obs, action, reward.astype(np.float32), done, [{}, {}])
        assert_same_samples(ours, theirs, seed=number)


@pytest.mark.parametrize(("action", "reward"), [(295, 0.0), (-6, 0.0), (2**70, 0.0), (0, 1e300)])
@pytest.mark.parametrize("space", [VECTOR, IMAGE], ids=["vector", "image"])
def test_bad_values_are_still_refused(space, action, reward):
    bank, obs = new_bank(space, ACTIONS[0], None), np.zeros(space.shape, space.dtype)
    for _ in range(3):
        bank.add(obs, 0, 0.5, obs.copy(), False, False)
    before = contents(bank)
    with pytest.raises((ValueError, TypeError), match=r"action|reward"):
        bank.add(obs, action, reward, obs + 1, False, False)
    assert contents(bank) == before


@pytest.mark.parametrize("space", [VECTOR, IMAGE], ids=["vector", "image"])
def test_an_interrupt_leaves_all_of_a_step_or_none(space):
    first = list(steps(space, ACTIONS[0], 2, 5))
    whole = new_bank(space, ACTIONS[0], 2)
    for step in first:
        whole.add(*step)

    def started():
        bank = new_bank(space, ACTIONS[0], 2)
        for step in first[:3]:
            bank.add(*step)
        return bank

    for line in first_runs(partial(started().add, *first[3])):
        interrupted(partial((bank := started()).add, *first[3]), line)
        for step in first[len(bank) // 2 :]:
            bank.add(*step)
        assert contents(bank) == contents(whole)
