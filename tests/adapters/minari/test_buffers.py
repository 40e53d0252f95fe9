import runpy
from pathlib import Path

import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer, RolloutBuffer

from replaybank import CompressedDictReplayBuffer, CompressedHerReplayBuffer, CompressedReplayBuffer
from replaybank.adapters.minari import export_dataset, fill_buffer
from tests.algorithms.filling import assert_same_samples, empty, play
from tests.algorithms.pixels import chase
from tests.scripted import Counter, Picture, vector

pytestmark = pytest.mark.filterwarnings(r"ignore:`?\w+`? is (set to )?None")


def recorded(*episodes, action_space=None, observation_space=None):
    """A dataset that Minari itself wrote. An episode is its length and its two last flags."""
    buffers = [
        EpisodeBuffer(
            observations=np.float32([[0, number, t] for t in range(length + 1)]),
            actions=np.full((length, 1), 1, np.float32) if action_space else np.arange(length) % 3,
            rewards=np.ones(length),
            terminations=np.arange(length) == length - 1 if terminated else np.zeros(length, bool),
            truncations=np.arange(length) == length - 1 if truncated else np.zeros(length, bool),
        )
        for number, (length, terminated, truncated) in enumerate(episodes)
    ]
    env = Counter(action_space=action_space)
    both = {"observation_space": env.observation_space, "action_space": env.action_space}
    return minari.create_dataset_from_buffers("theirs-v0", buffers, jpeg_encoding=False, **both)


def transitions(buffer):
    """What each slot that can be drawn would sample as, in any order."""
    found = []
    for slot, env in np.ndindex(buffer.size(), buffer.n_envs):
        sides = [buffer.observations, buffer.next_observations]
        arrays = [a for side in sides for a in (side.values() if isinstance(side, dict) else [side])]
        terminal = buffer.dones[slot, env] > buffer.timeouts[slot, env]
        found.append((terminal, *(a[slot, env].tobytes() for a in (*arrays, buffer.actions, buffer.rewards))))
    return sorted(found)


@pytest.mark.parametrize("cls", [ReplayBuffer, CompressedReplayBuffer, CompressedDictReplayBuffer])
@pytest.mark.parametrize(("n_envs", "steps"), [(1, 15), (3, 47)])
@pytest.mark.parametrize("continuous", [False, True])
def test_a_round_trip_keeps_every_bit(cls, n_envs, steps, continuous):
    env = chase(n_envs, continuous=continuous, keyed="Dict" in cls.__name__)
    source, copy = play(env, steps, empty(cls, env)), empty(cls, env)
    dataset = export_dataset(source, "ours/chase-v0", author="Tests", scale_actions=True)
    assert fill_buffer(copy, "ours/chase-v0") == dataset.total_steps == min(steps, 20) * n_envs
    assert transitions(copy) == transitions(source)
    for episode in dataset:
        assert episode.terminations.sum() + episode.truncations.sum() == 1
        assert episode.terminations[-1] or episode.truncations[-1]
        assert all(action in env.action_space for action in episode.actions)


def test_actions_whose_scaling_rounds_come_back_exactly():
    env = vector(Counter(action_space=spaces.Box(0.1, 0.7, (2, 2))))
    source, copy = play(env, 20, empty(ReplayBuffer, env)), empty(ReplayBuffer, env)
    fill_buffer(copy, export_dataset(source, "ours-v0", scale_actions=True))
    assert copy.actions.tobytes() == source.actions.tobytes()


@pytest.mark.parametrize("shape", [(40, 40, 3), (40, 40, 1), (4, 40, 40)])
def test_images_are_not_made_jpegs(shape):
    env = vector(Picture(shape=shape))
    source = play(env, 5, empty(CompressedReplayBuffer, env))
    export_dataset(source, "ours-v0")
    [episode] = minari.load_dataset("ours-v0")
    np.testing.assert_array_equal(episode.observations[:-1], source.observations[:5, 0])
    assert list(episode.observations[-1, 0, :3, 0]) == [0, 0, 5]


def test_channel_last_images_fill_a_channel_first_buffer():
    env = vector(Picture(shape=(40, 40, 3)))
    dataset = export_dataset(play(env, 5, empty(ReplayBuffer, env)), "ours-v0")
    buffer = CompressedReplayBuffer(9, spaces.Box(0, 255, (3, 40, 40), np.uint8), env.action_space)
    fill_buffer(buffer, dataset)
    assert list(buffer.next_observations[4, 0, 0, 0, :3]) == [0, 0, 5]


def test_discrete_observations():
    source, copy = (CompressedReplayBuffer(3, spaces.Discrete(9), spaces.Discrete(2)) for _ in range(2))
    for t in range(3):
        source.add(np.array([t]), np.array([t + 1]), np.array([1]), np.ones(1), np.zeros(1), [{}])
    dataset = export_dataset(source, "ours-v0")
    assert dataset[0].observations.tolist() == [0, 1, 2, 3]
    fill_buffer(copy, dataset)
    assert_same_samples(source, copy)


@pytest.mark.parametrize("cls", [ReplayBuffer, CompressedReplayBuffer])
def test_episodes_end_at_flags_gaps_and_the_newest_row(cls):
    env = vector(Counter(4), Counter(3, name=1, timeout=True))
    buffer = play(env, 3, play(env, 6, empty(cls, env, rows=8)))  # the first row is overwritten
    summary = [
        (*episode.observations[0], len(episode), episode.terminations[-1])
        for episode in export_dataset(buffer, "ours-v0")
    ]
    first = [(0, 0, 1, 3, True), (0, 1, 0, 2, False), (0, 2, 0, 3, False)]
    assert summary == [*first, (1, 0, 1, 2, False), (1, 1, 0, 3, False), (1, 3, 0, 3, False)]


@pytest.mark.parametrize("cls", [ReplayBuffer, CompressedReplayBuffer])
def test_the_row_that_optimize_memory_usage_spoils_is_left_out(cls):
    env = vector(Picture(None, shape=(24, 24, 1)))
    buffer = empty(cls, env, rows=5, optimize_memory_usage=True, handle_timeout_termination=False)
    [episode] = export_dataset(play(env, 7, buffer), "ours-v0")
    assert episode.observations[:, 0, 2, 0].tolist() == [3, 4, 5, 6, 7]


@pytest.mark.parametrize(("scale", "stored"), [(True, 0.5), (False, 1.0)])
def test_actions_are_scaled_as_sb3_scales_them(scale, stored):
    space = spaces.Box(-2, 2, (1,))
    buffer = empty(CompressedReplayBuffer, vector(Counter(action_space=space)))
    fill_buffer(buffer, recorded((3, True, False), action_space=space), scale_actions=scale)
    assert (buffer.actions[:3] == stored).all()
    assert (export_dataset(buffer, "ours-v0")[0].actions == 1).all()


def test_flags_become_sb3s():
    buffer = empty(CompressedReplayBuffer, vector(Counter()))
    fill_buffer(buffer, recorded((2, True, False), (2, False, True), (2, True, True), (2, False, False)))
    assert buffer.dones[:8, 0].tolist() == [0, 1] * 4
    assert buffer.timeouts[:8, 0].tolist() == [0, 0, 0, 1, 0, 0, 0, 1]


def test_no_n_step_return_joins_two_episodes_or_earlier_play():
    env = vector(*(Counter(None, name=9) for _ in range(3)))
    buffer = play(env, 2, empty(CompressedReplayBuffer, env, n_steps=3, gamma=1.0))
    dataset = recorded((7, False, False), (2, True, False), (8, False, True))
    with pytest.raises(ValueError, match=r"last 2 of the dataset's 17.*drop_remainder=True"):
        fill_buffer(buffer, dataset)
    assert buffer.size() == 2
    assert fill_buffer(buffer, dataset, drop_remainder=True) == 15
    batch = buffer.sample(500)
    moved = batch.next_observations - batch.observations
    assert (moved[:, :2] == 0).all()
    assert (moved[:, 2:] == batch.rewards).all()
    assert len(batch.observations[batch.observations[:, 0] == 0].unique(dim=0)) == 15


def test_a_filtered_dataset():
    dataset = recorded((9, True, False), (2, True, False), (3, True, False))
    buffer = empty(CompressedReplayBuffer, vector(Counter()), rows=5)
    with pytest.raises(ValueError, match="14 steps, but the buffer holds 5"):
        fill_buffer(buffer, dataset)
    assert buffer.size() == 0
    fill_buffer(buffer, dataset.filter_episodes(lambda episode: len(episode) < 5))
    assert buffer.observations[:, 0, 1].tolist() == [1, 1, 2, 2, 2]


def test_her():
    env = chase(2, keyed=True)
    dataset = export_dataset(play(env, 15, empty(HerReplayBuffer, env)), "ours-v0")
    buffers = [empty(cls, env) for cls in (HerReplayBuffer, CompressedHerReplayBuffer)]
    for buffer in buffers:
        fill_buffer(buffer, dataset)
        assert (buffer.ep_length[:15] > 0).all()
    assert_same_samples(*buffers)


def with_infos(cls, info_of, steps):
    """A HER buffer of two environments, whose reward names each step."""
    env = chase(2, keyed=True)
    buffer, obs = empty(cls, env, rows=6, copy_info_dict=True), env.reset()
    for t in range(steps):
        names = np.array([t, 100 + t])
        buffer.add(obs, obs, np.zeros(2, int), names, names % 3 == 0, [info_of(name) for name in names])
    return buffer


@pytest.mark.parametrize("cls", [HerReplayBuffer, CompressedHerReplayBuffer])
@pytest.mark.parametrize("steps", [4, 9])
def test_hers_infos_go_to_a_dataset_and_back(cls, steps):
    def info_of(name):
        return {"name": name, "grip": {"at": np.full(2, name / 2)}} | ({} if name % 3 else {"episode": {}})

    copy = with_infos(cls, info_of, 0)
    assert fill_buffer(copy, export_dataset(with_infos(cls, info_of, steps), "ours-v0")) == 2 * min(steps, 6)
    for at in np.ndindex(copy.size(), 2):
        assert copy.infos[at]["name"] == copy.rewards[at] == 2 * copy.infos[at]["grip"]["at"][1]


def test_infos_that_a_dataset_cannot_hold_are_named(datasets):
    def info_of(name):
        return {"name": name, "text": "go", "ragged": [0] * name} | ({"rare": 1} if name == 2 else {})

    buffer = with_infos(CompressedHerReplayBuffer, info_of, 4)
    with pytest.raises(ValueError, match=r"\['text', 'ragged', 'rare'\] lack. Pass info_keys=\['name'\]"):
        export_dataset(buffer, "ours-v0")
    assert not list(datasets.iterdir())
    assert list(export_dataset(buffer, "ours-v0", info_keys=["name"])[0].infos) == ["name"]


def test_refusals(datasets, tmp_path, monkeypatch):
    env = vector(Counter())
    buffer, dataset = play(env, 3, empty(CompressedReplayBuffer, env)), recorded((2, True, False))
    with pytest.raises(FileNotFoundError, match=r"not found locally.*minari\.download_dataset"):
        fill_buffer(buffer, "absent-v0")
    with pytest.raises(ValueError, match="does not fit"):
        fill_buffer(empty(ReplayBuffer, chase()), dataset)
    with pytest.raises(ValueError, match="Pass a replay buffer"):
        fill_buffer(empty(RolloutBuffer, env), dataset)
    with pytest.raises(ValueError, match="empty"):
        export_dataset(empty(ReplayBuffer, env), "ours-v0")
    for name in ("../up-v0", "unversioned"):
        with pytest.raises(ValueError, match="not a Minari id"):
            export_dataset(buffer, name)
    with pytest.raises(FileExistsError):
        export_dataset(buffer, "theirs-v0")
    with pytest.raises(TypeError):
        export_dataset(buffer, "ours-v0", env=5)
    assert [path.name for path in datasets.iterdir()] == ["theirs-v0"]
    assert len(minari.load_dataset("theirs-v0")[0]) == 2
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", "relative")
    with pytest.raises(ValueError, match="absolute"):
        export_dataset(buffer, "ours-v0")
    assert not list(tmp_path.iterdir())


def test_the_example_runs(capsys):
    runpy.run_path(str(Path(__file__).parents[3] / "examples/dqn_from_recorded_play.py"))["main"](
        ["--steps", "16"]
    )
    assert "from 16 recorded transitions and 16 new" in capsys.readouterr().out
