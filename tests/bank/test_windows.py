"""Windows, `locate`, `future` and new rewards, against the plain-list twin."""

import pickle
from collections import Counter

import numpy as np
import pytest
from torch.utils.data import DataLoader

from replaybank import Bank, Mixture, Windows
from replaybank.adapters.torch import Transitions
from replaybank.schema.tree import mapped
from replaybank.storage.frames import FrameStore
from tests.bank import twin
from tests.bank.actors import Actor
from tests.bank.twin import World, assert_tree

OFFSETS = {"obs": (3, -4, 0, 1, 1, 40), "action": range(-2, 5), "reward": np.array([1, -1]), "fields": (-40,)}


def assert_windows(windows, world, offsets, pad):
    offsets = dict.fromkeys(OFFSETS, (0,)) | offsets
    for item, id in enumerate(windows.id):
        steps = world.twin.episode_of(id)
        at, found = (
            [each.id for each in steps].index(id),
            mapped(lambda array, item=item: array[item], windows),
        )
        lines = {
            "obs": (world.space, [each.obs for each in steps] + [steps[-1].next_obs], found.obs),
            "action": (world.action_space, [each.action for each in steps], found.action),
            "reward": (twin.spaces.Box(0, 9, ()), [each.reward for each in steps], found.reward),
            "fields": (twin.spaces.Dict(world.fields), [each.fields for each in steps], found.fields),
        }
        for name, (space, line, values) in lines.items():
            inside = [0 <= at + offset < len(line) for offset in offsets[name]]
            places = [min(max(at + offset, 0), len(line) - 1) for offset in offsets[name]]
            shown = [mask or pad == "edge" for mask in inside]
            expected = [
                mapped(lambda x, s=s: x if s else np.zeros_like(x)[()], line[p])
                for p, s in zip(places, shown, strict=True)
            ]
            assert_tree(values, space, expected)
            assert getattr(found, f"{name}_mask").tolist() == inside
            if name == "obs":
                terminal = [
                    s and p == len(steps) and steps[-1].terminated for p, s in zip(places, shown, strict=True)
                ]
                assert found.is_terminal.tolist() == terminal


def wrapped(n_envs, mode, obs="stack", **options):
    world = World(70, n_envs, mode, obs, "nested", ("latent", "mode"), end=0.25, **options).play(90)
    assert min(map(len, world.twin.episodes())) == 1 and world.twin.held[0].id > 0
    return world


@pytest.mark.parametrize("pad", ["edge", "zero"])
@pytest.mark.parametrize(
    ("n_envs", "mode", "obs"), [(None, None, "stack"), (3, "same_step", "vector"), (3, "next_step", "nested")]
)
def test_every_window(n_envs, mode, obs, pad):
    world = wrapped(n_envs, mode, obs)
    for _ in range(2):  # the second time, the links that lead back have been kept up by `add`
        for offsets in (OFFSETS, {}):
            assert_windows(world.bank.get_windows(world.bank.ids, pad=pad, **offsets), world, offsets, pad)
        world.play(7).reset(0)
        world.play(2)


def test_windows_run_across_chunks_and_on_disk(tmp_path):
    world = World(150, 2, "next_step", fields=("latent", "mode"), directory=tmp_path)
    actor, reader = (
        Actor(world.bank, 2, "no_final_obs", "stack", ("latent", "mode"), 1),
        Bank.open(tmp_path, readonly=True),
    )
    for turn in range(15):
        actor.play(5).send(world.play(3).bank, world.twin, arrives=turn != 11)
    world.bank.flush()
    assert_windows(reader.get_windows(reader.ids, **OFFSETS), world, OFFSETS, "edge")


@pytest.mark.parametrize("prioritized", [False, True])
def test_they_are_drawn_as_transitions_are_and_served_everywhere(prioritized):
    world = wrapped(3, "next_step", prioritized=prioritized)
    bank = world.bank
    if prioritized:
        bank.update_priorities(bank.ids, np.arange(70))
    for options in ({"beta": 0.7}, {"normalize": "buffer"}):
        batch, windows = (
            pickle.loads(pickle.dumps(bank)).sample(30, **options),
            bank.sample_windows(30, **options),
        )
        assert twin.same((batch.id, batch.weight), (windows.id, windows.weight))
    mixture, dataset = Mixture([bank, bank.view(len)], [1, 1]), Transitions(bank, windows=OFFSETS)

    def with_the_banks_ids(windows):
        seen = [mapped(lambda array, row=row: array[row, 2], windows.obs) for row in range(9)]  # at offset 0
        ids = [next(each.id for each in world.twin.held if twin.same(each.obs, obs)) for obs in seen]
        return windows._replace(id=np.array(ids))

    for windows in (
        next(bank.batches(9, windows=OFFSETS)),
        with_the_banks_ids(mixture.sample_windows(9, **OFFSETS)),
        with_the_banks_ids(next(mixture.batches(9, windows=OFFSETS, beta=1))),
        *(
            next(iter(DataLoader(dataset, 9, shuffle=True, collate_fn=how)))
            for how in (None, dataset.collate)
        ),
    ):
        assert type(windows) is Windows and len(windows.id) == 9
        windows = windows._replace(action=tuple(windows.action))  # torch turns a tuple into a list
        assert_windows(mapped(np.asarray, windows), world, OFFSETS, "edge")


def test_only_the_keys_asked_for_are_read(monkeypatch):
    bank = wrapped(3, "next_step", "nested").bank
    whole = bank.get_windows(bank.ids, obs=(0, 1))
    assert twin.same(bank.get_windows(bank.ids, obs=(0, 1), keys=["a"]).obs, {"a": whole.obs["a"]})
    assert bank.sample_windows(3, obs=(), action=()).obs["a"][0].shape == (3, 0, 3, 24, 24)
    monkeypatch.setattr(FrameStore, "fetch", None)
    part = bank.get_windows(bank.ids, obs=(0, 1), keys={"b"}).obs
    assert list(part) == ["b"] and twin.same(part["b"], whole.obs["b"])


@pytest.mark.parametrize(("n_envs", "mode"), [(None, None), (3, "same_step"), (3, "next_step")])
def test_locate_and_future(n_envs, mode):
    world = wrapped(n_envs, mode, "vector")
    ids = np.random.default_rng(0).permutation(np.repeat(world.bank.ids, 2)).reshape(2, -1)
    lines = {id: [each.id for each in world.twin.episode_of(id)] for id in world.bank.ids}
    firsts, distances = world.bank.locate(ids)
    assert firsts.shape == ids.shape
    assert list(zip(firsts.flat, distances.flat, strict=True)) == [
        (lines[id][0], lines[id].index(id)) for id in ids.flat
    ]
    for gamma in (None, 0.6, 0):
        for id, line in lines.items():
            ahead = line[line.index(id) :]
            counts, weights = (
                Counter(world.bank.future(np.full(3000, id), gamma=gamma)),
                (1 if gamma is None else gamma) ** np.arange(len(ahead)),
            )
            assert counts.keys() <= set(ahead)
            np.testing.assert_allclose(
                [counts[each] / 3000 for each in ahead], weights / weights.sum(), atol=0.045
            )


def test_new_rewards_reach_sums_episodes_and_files(tmp_path):
    world = wrapped(3, "next_step", directory=tmp_path)
    bank, reader = world.bank, Bank.open(tmp_path, readonly=True)
    for rewards in (np.arange(70), np.arange(70) / 8):
        bank.update(np.append(bank.ids, -1), reward=np.append(rewards, np.nan), mode=np.ones(71))
        for each, reward in zip(world.twin.held, rewards, strict=True):
            each.reward, each.fields["mode"] = reward, 1
        bank.flush()
        for each in (bank, reader, bank.copy(), pickle.loads(pickle.dumps(bank))):
            twin.assert_episodes(each, world.twin.episodes(), ids=False)
        twin.assert_holds(reader, world.twin)


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda bank: bank.sample_windows(1, keys=["c"]), ValueError, "no key 'c'. Its keys are"),
        (lambda bank: bank.sample_windows(1, keys="a"), ValueError, "keys must be a list"),
        (
            lambda bank: bank.sample_windows(1, obs=(0, 1.0)),
            ValueError,
            "obs must be a list of offsets in whole",
        ),
        (lambda bank: bank.sample_windows(1, action=16), ValueError, "action must be a list of offsets"),
        (lambda bank: bank.sample_windows(1, reward=[True]), ValueError, "reward must be a list of offsets"),
        (lambda bank: bank.sample_windows(1, obs=range(10**12)), ValueError, "offsets, over 4,096"),
        (lambda bank: bank.sample_windows(1, fields=(-(10**30),)), ValueError, "more than 65,536 steps"),
        (lambda bank: bank.sample_windows(10**5, obs=range(4000)), ValueError, "more than 32 GiB"),
        (lambda bank: bank.sample_windows(1, pad="wrap"), ValueError, '"edge" or "zero"'),
        (lambda bank: bank.batches(1, windows={"ob": (0,)}), TypeError, "not 'ob'"),
        (lambda bank: bank.batches(1, length=2, windows={}), TypeError, "without a length"),
        (lambda bank: bank.get_windows([0]), KeyError, "no transition with the id 0"),
        (lambda bank: bank.future([0]), KeyError, "no transition with the id 0"),
        (lambda bank: bank.locate([-1]), KeyError, "no transition with the id -1"),
        (lambda bank: bank.future(bank.ids, gamma=2), ValueError, "gamma"),
        (lambda bank: bank.update(bank.ids[:2], reward=[0.5, np.inf], mode=[1, 1]), ValueError, "finite"),
        (lambda bank: bank.update(bank.ids[:2], reward=[0.5, 1e300]), ValueError, "finite"),
        (lambda bank: bank.update(bank.ids[:2], reward=0.5), ValueError, "reward has shape"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(call, error, cause):
    bank = wrapped(3, "next_step", "nested").bank
    before = pickle.dumps(bank)
    with pytest.raises(error, match=cause):
        call(bank)
    assert pickle.dumps(bank) == before
