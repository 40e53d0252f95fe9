"""Banks to datasets and back, and what is refused on the way."""

import copy
import gc
import subprocess
import sys
import tracemalloc

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from stable_baselines3.common.buffers import ReplayBuffer

from replaybank import Bank, CompressedReplayBuffer
from replaybank.adapters.minari import export_dataset, fill_buffer, import_dataset
from tests.play import assert_same
from tests.scripted import Counter

pytestmark = pytest.mark.filterwarnings(r"ignore:`?\w+`? is (set to )?None")

VECTOR, TWO, TORQUE = spaces.Box(-9, 9, (3,)), spaces.Discrete(2), spaces.Box(-2, 2, (1,))
SPACES = {
    "float64": spaces.Box(-np.inf, np.inf, (2, 3), np.float64),
    "float16": spaces.Box(-9, 9, (2,), np.float16),
    "scalar": spaces.Box(-9, 9, ()),
    "image": spaces.Box(0, 255, (40, 40, 3), np.uint8),
    "grey": spaces.Box(0, 255, (40, 40), np.uint8),
    "bool": spaces.Box(0, 1, (10, 10, 4), bool),
    "int64": spaces.Box(-(2**62), 2**62, (2,), np.int64),
    "discrete": spaces.Discrete(300, start=-7),
    "multi-discrete": spaces.MultiDiscrete([[2, 3], [4, 500]], np.int16, start=[[0, -1], [5, 0]]),
    "multi-binary": spaces.MultiBinary(3),
    "multi-binary-2d": spaces.MultiBinary([2, 3]),
    "long tuple": spaces.Tuple([spaces.Discrete(9, start=10 * n) for n in range(12)]),
    "nested": spaces.Dict(
        a=spaces.Tuple([TWO, spaces.Dict(b=VECTOR)]), c=spaces.Dict(d=spaces.Tuple([VECTOR]))
    ),
    "empty parts": spaces.Dict(a=VECTOR, b=spaces.Tuple([]), c=spaces.Dict()),
    "odd keys": spaces.Dict(dict.fromkeys(["..", " ", "_index_0", "a.b", "a\\b", "größe", "\n"], VECTOR)),
}


def random_bank(observed=VECTOR, acted=TWO, fields=None):
    """Episodes that end by termination, by truncation and by both."""
    step = spaces.Tuple(map(copy.deepcopy, [observed, acted, spaces.Dict(fields or {})]), seed=0)
    bank = Bank(9, observed, acted, fields=fields)
    for flags in [(True, False), (False, True), (True, True)]:
        obs = step.sample()[0]
        for t in range(3):
            next_obs, action, values = step.sample()
            bank.add(obs, action, t / 3, next_obs, *(flags if t == 2 else (False, False)), **values)
            obs = next_obs
    return bank


def theirs(episodes, observed=VECTOR, acted=TWO, **options):
    """A dataset that Minari itself wrote. An episode is its observations and any other members."""
    buffers = []
    for observations, others in episodes:
        steps = len(next(iter(observations.values())) if isinstance(observations, dict) else observations) - 1
        flags = dict.fromkeys(("terminations", "truncations"), np.zeros(steps, bool))
        members = {"actions": np.zeros(steps, int), "rewards": np.ones(steps)} | flags | others
        buffers.append(EpisodeBuffer(observations=observations, **members))
    both = {"observation_space": observed, "action_space": acted}
    return minari.create_dataset_from_buffers("theirs-v0", buffers, jpeg_encoding=False, **both, **options)


@pytest.mark.parametrize("kind", SPACES)
def test_every_kind_of_space_comes_back_as_observation_action_and_field(kind):
    space = SPACES[kind]
    bank = random_bank(space, space, {"kept": space})
    export_dataset(bank, "ours-v0")
    dataset = minari.load_dataset("ours-v0")
    for episode, stored in zip(dataset, bank.episodes, strict=True):
        np.testing.assert_equal((episode.observations, episode.actions), (stored.obs[:], stored.action))
    back = import_dataset(dataset)
    assert (back.observation_space, back.action_space, back.fields) == (space, space, {"kept": space})
    assert_same(back.get(back.ids), bank.get(bank.ids))


@pytest.mark.parametrize("key", ["a/b", "/", "", ".", "a\0b", "\udc80", 3])
@pytest.mark.parametrize("place", ["observed", "acted", "fields"])
def test_a_key_that_hdf5_cannot_hold_is_refused_before_anything_is_written(datasets, key, place):
    space = spaces.Tuple([TWO, spaces.Dict({key: VECTOR})])
    bank = random_bank(**{place: {"kept": space} if place == "fields" else space})
    with pytest.raises(ValueError, match="cannot store the key"):
        export_dataset(bank, "new/ours-v0")
    assert not list(datasets.iterdir())


def test_other_things_that_minari_cannot_store(datasets):
    with pytest.raises(ValueError, match="key 'loss/q' of the fields"):
        export_dataset(random_bank(fields={"loss/q": VECTOR}), "ours-v0")
    with pytest.raises(ValueError, match="Minari cannot store"):
        export_dataset(random_bank(spaces.Dict(a=VECTOR, b=spaces.Box(0, 1, (0, 2)))), "ours-v0")
    assert not list(datasets.iterdir())


def test_a_failed_export_leaves_no_namespace_but_those_that_were_there(datasets):
    export_dataset(random_bank(), "old/ours-v0")
    before = sorted(datasets.rglob("*"))
    with pytest.raises(ValueError, match="eval_env"):
        export_dataset(random_bank(), "old/new/newer/ours-v0", eval_env=5)
    assert sorted(datasets.rglob("*")) == before


def test_a_vectors_wrapped_bank_exports_its_partial_episodes_too():
    envs = gym.vector.SyncVectorEnv([lambda: Counter(4), lambda: Counter(2, name=1, timeout=True)])
    bank, (obs, _) = Bank.for_env(envs, 12), envs.reset()
    for _ in range(11):
        next_obs, *outcome, _ = envs.step(actions := np.ones(2, int))
        bank.add(obs, actions, outcome[0], next_obs, *outcome[1:])
        obs = next_obs
    found = [(*e.observations[0], len(e), e.terminations[-1]) for e in export_dataset(bank, "ours-v0")]
    first = [(0, 0, 3, 1, True), (0, 1, 0, 4, True), (0, 2, 0, 1, False)]
    assert found == [*first, (1, 1, 0, 2, False), (1, 2, 0, 2, False), (1, 3, 0, 2, False)]


def with_actions(cls, actions, space=TORQUE, **options):
    buffer = cls(len(actions), VECTOR, space, **options)
    for action in actions:
        obs = np.zeros((1, 3), np.float32)
        buffer.add(obs, obs, np.array([[action]], space.dtype), np.ones(1), np.zeros(1), [{}])
    return buffer


def exported_actions(source, name="ours", **options):
    return [
        x for each in export_dataset(source, f"{name}-v0", **options) for x in each.actions[:, 0].tolist()
    ]


@pytest.mark.parametrize("cls", [ReplayBuffer, CompressedReplayBuffer])
def test_an_export_asks_for_the_scale_of_actions_that_were_added_by_hand(datasets, cls):
    buffer = with_actions(cls, [0.8])
    with pytest.raises(ValueError, match=r"not known.*scale_actions=True.*scale_actions=False"):
        export_dataset(buffer, "ours-v0")
    assert not list(datasets.iterdir())
    assert exported_actions(buffer, "a", scale_actions=False) == [np.float32(0.8)]
    assert exported_actions(buffer, "b", scale_actions=True) == pytest.approx([1.6])
    buffer.scaled_actions = False
    assert exported_actions(buffer, "c") == [np.float32(0.8)]


def test_a_bank_of_an_unknown_scale_is_asked_for_it_too(tmp_path):
    with_actions(CompressedReplayBuffer, [0.8]).save(tmp_path / "saved")
    with pytest.raises(ValueError, match="not known"):
        export_dataset(Bank.load(tmp_path / "saved").copy(), "ours-v0")


def test_actions_that_sb3_cannot_have_scaled_are_not_unscaled(datasets):
    buffer = with_actions(CompressedReplayBuffer, [0.5, -1.5], scaled_actions=True)
    with pytest.raises(ValueError, match="scale_actions=False"):
        export_dataset(buffer, "ours-v0")
    assert not list(datasets.iterdir())
    assert exported_actions(buffer, scale_actions=False) == [0.5, -1.5]


def test_a_bank_remembers_that_sb3_scaled_its_actions(tmp_path):
    buffer = with_actions(CompressedReplayBuffer, [0.5, -1], scaled_actions=True)
    buffer.save(tmp_path / "saved")
    imported = import_dataset(export_dataset(buffer, "ours-v0"))
    assert not imported.fields
    again = CompressedReplayBuffer.from_bank(imported)
    for number, source in enumerate([buffer.bank, Bank.load(tmp_path / "saved").copy(), imported, again]):
        assert exported_actions(source, number) == [1, -2]


def test_actions_past_the_bounds_of_a_space_that_needs_no_scaling():
    buffer = with_actions(ReplayBuffer, [1.5], spaces.Box(-1, 1, (1,)))
    assert export_dataset(buffer, "ours-v0")[0].actions == 1.5


def test_fill_buffer_spoils_no_action_by_scaling():
    fixed, whole = spaces.Box(3, 3, (1,)), spaces.Box(0, 5, (1,), int)
    buffer = ReplayBuffer(9, VECTOR, fixed)
    fill_buffer(buffer, export_dataset(random_bank(acted=fixed), "fixed-v0"))
    assert (export_dataset(buffer, "again-v0")[0].actions == 3).all()
    buffer, bank = ReplayBuffer(9, VECTOR, whole), random_bank(acted=whole)
    fill_buffer(buffer, export_dataset(bank, "whole-v0"))
    assert buffer.actions.ravel().tolist() == bank.get(bank.ids).action.ravel().tolist()


def test_fill_buffer_keeps_to_the_buffers_scale_and_bounds():
    dataset = export_dataset(with_actions(ReplayBuffer, [1.5]), "ours-v0", scale_actions=False)
    for scaled, stored in [(True, 0.75), (False, 1.5)]:
        buffer = CompressedReplayBuffer(9, VECTOR, TORQUE, scaled_actions=scaled)
        with pytest.raises(ValueError, match="mix two scales"):
            fill_buffer(buffer, dataset, scale_actions=not scaled)
        fill_buffer(buffer, dataset)
        assert (buffer.actions[0].item(), buffer.bank.sample(1).action.item()) == (stored, 1.5)
    with pytest.raises(ValueError, match="action space"):
        fill_buffer(CompressedReplayBuffer(9, VECTOR, spaces.Box(-3, 3, (1,))), dataset)


def test_what_is_added_to_an_import_drops_nothing():
    source = random_bank()
    bank = import_dataset(export_dataset(source, "ours-v0"))
    imported = bank.ids
    for _ in range(3):
        bank.add_episode(np.zeros((51, 3), np.float32), [0] * 50, [0] * 50, terminated=True)
    assert (bank.capacity, len(bank)) == (None, 159)
    assert_same(bank.get(imported), source.get(source.ids))


def test_an_export_makes_none_of_sb3s_wide_arrays():
    buffer = with_actions(CompressedReplayBuffer, [0.5] * 9, scaled_actions=True)
    before = buffer.nbytes
    export_dataset(buffer, "ours-v0")
    assert buffer.nbytes == before


def test_a_dataset_that_minari_collected():
    env = minari.DataCollector(
        gym.make("Taxi-v4" if "Taxi-v4" in gym.registry else "Taxi-v3"), record_infos=True
    )
    for seed in range(3):
        env.reset(seed=seed)
        for step in range(4 + seed):
            env.step(step % 6)
    dataset = env.create_dataset("taxi-v0").filter_episodes(lambda episode: episode.id != 1)
    bank = import_dataset(
        dataset, capacity=1e3, fields={"action_mask": spaces.MultiBinary(6)}, prioritized=True
    )
    assert (len(bank), bank.capacity) == (10, 1000)
    for episode, stored in zip(dataset, bank.episodes, strict=True):
        assert_same(stored.obs[:], episode.observations)
        assert_same(stored.fields["action_mask"], episode.infos["action_mask"][1:])
        assert stored.total_reward == episode.rewards.sum()


def test_unfinished_episodes_stay_apart_though_their_observations_are_equal():
    bank = import_dataset(theirs([(np.zeros((3, 3), np.float32), {})] * 2))
    assert bank.get(bank.ids).truncated.tolist() == [False, True] * 2


def test_text_can_be_left_out():
    observations = {"state": np.ones((3, 3), np.float32), "mission": ["go"] * 3}
    dataset = theirs([(observations, {})], spaces.Dict(state=VECTOR, mission=spaces.Text(9)))
    with pytest.raises(ValueError, match=r"observation_keys=\['state'\]"):
        import_dataset(dataset)
    assert list(import_dataset(dataset, observation_keys=["state"]).sample(1).obs) == ["state"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity": 3}, "4 steps, but the capacity is 3"),
        ({"n_envs": 2}, "takes no n_envs"),
        ({"observation_keys": ["a"]}, "some of the keys"),
        ({"fields": {"absent": TWO}}, "episode 0. It has no info 'absent'"),
        ({}, "episode 1. action holds a value outside"),
    ],
)
def test_import_refusals(tmp_path, options, message):
    steps = np.zeros((3, 3), np.float32)
    with pytest.raises(ValueError, match=message):
        import_dataset(
            theirs([(steps, {}), (steps, {"actions": np.array([0, 7])})]), directory=tmp_path, **options
        )
    gc.collect()
    assert not list(tmp_path.iterdir())


def test_an_import_to_disk_can_be_opened_at_once_and_exported(tmp_path):
    bank = random_bank(SPACES["image"], fields={"latent": spaces.Box(0, 1, (128,))})
    with import_dataset(export_dataset(bank, "ours-v0"), directory=tmp_path):
        reader = Bank.open(tmp_path, readonly=True)
    back = import_dataset(export_dataset(reader, "again-v0"))
    assert_same(back.get(back.ids), bank.get(bank.ids))


def test_an_import_holds_a_few_episodes_at_most():
    frames = np.zeros((21, 3, 128, 128), np.uint8)
    dataset = theirs([(frames, {})] * 40, spaces.Box(0, 255, frames.shape[1:], np.uint8))
    import_dataset(dataset)  # compiles
    tracemalloc.start()
    bank = import_dataset(dataset)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(bank.episodes) == 40
    assert peak < 12 * frames.nbytes


def test_banks_need_neither_torch_nor_sb3():
    check = "import sys, replaybank.adapters.minari; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0


def test_metadata_becomes_meta_and_comes_back():
    bank = Bank(9, spaces.Discrete(2), spaces.Discrete(2))
    metas = [
        {"seed": 3, "task": "pick up/the cup", "id": None, "parts": {"a": [1, 2.5]}},
        {},
        {"seed": "none"},
    ]
    for meta in metas:
        bank.add_episode([0, 1], [0], [1], terminated=True, meta=meta)
    dataset = export_dataset(bank, "metas/test-v0")
    assert next(iter(dataset.storage.get_episode_metadata([0])))["seed"] == 3
    dataset.storage.update_episode_metadata([{"options/level": np.arange(2), "score": np.nan}], [1])
    metas[1] = {"options": {"level": [0, 1]}, "score": "nan"}
    assert [episode.meta for episode in import_dataset(dataset).episodes] == metas


def test_a_view_exports_its_episodes_alone():
    bank = Bank(9, spaces.Discrete(2), spaces.Discrete(2))
    for number in range(4):
        bank.add_episode([0, 1], [0], [number], terminated=True)
    dataset = export_dataset(bank.view(bank.episodes[1::2]).on("cpu"), "view/test-v0")
    assert [episode.rewards.tolist() for episode in dataset] == [[1], [3]]


def test_discounts_are_kept_as_an_info_and_several_rewards_are_refused():
    episode = {"obs": np.ones((3, 2)), "action": [0, 1], "reward": [1, 2], "terminated": False}
    with pytest.warns(UserWarning, match="no place for a step's own discount"):
        dataset = export_dataset(Bank.from_episodes([episode | {"discount": [0.5, 1]}]), "discounts-v0")
    back = import_dataset(dataset, gamma=1)
    assert back.fields == {} and back.get(back.ids).discount.tolist() == [0.5, 1]
    with pytest.raises(ValueError, match="one reward for each step"):
        export_dataset(Bank.from_episodes([episode | {"reward": np.eye(2)}]), "objectives-v0")
    assert "objectives-v0" not in minari.list_local_datasets()
