"""`replaybank inspect` on every kind of snapshot."""

import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from PIL import Image, ImageSequence
from stable_baselines3.common.buffers import ReplayBuffer

import replaybank
from replaybank.inspection.frames import as_bytes, newest_frames
from replaybank.inspection.timeline import timeline_of
from tests.cli.commands import COUNTER, command
from tests.scripted import Counter, Goals, Picture, vector


def filled(*envs, steps, size=1000, cls=replaybank.CompressedReplayBuffer, **options):
    env = vector(*envs)
    buffer = cls(size, env.observation_space, env.action_space, n_envs=env.num_envs, **options)
    replaybank.warm_up(buffer, env.num_envs, env, None, warmup_steps=steps, seed=0)
    return buffer


def recorded(cls):
    buffer = cls() if cls is replaybank.DummyRecordBuffer else cls((6, 8), 3, 4)
    for step in range(7):
        buffer.add(np.full((6, 8, 3), (step, 9, 200), np.uint8), 1.0, step % 2)
    return buffer


@pytest.fixture
def inspect(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def inspect(buffer, *words, code=0):
        buffer.save("$a_b$.safetensors")  # Matplotlib must not read the name as a formula.
        assert command("inspect", "$a_b$.safetensors", *words) == code
        out, err = capsys.readouterr()
        return err if code else json.loads(out, parse_constant=pytest.fail) if "--json" in words else out

    return inspect


def test_episodes_of_a_wrapped_ring_with_two_environments(inspect):
    # Steps 13 to 22 of each are left. Episodes end at 14, 19 and at 14, 17, 20.
    buffer = filled(Counter(5), Counter(3, reward=2.0), steps=46, size=20)
    timeline = timeline_of(buffer)
    episodes = timeline.episodes
    assert (episodes.starts % 2).tolist() == [0, 1, 1, 0, 1, 0, 1]
    assert episodes.lengths.tolist() == [2, 2, 3, 5, 3, 3, 2]
    assert timeline.returns.tolist() == [2, 4, 6, 5, 6, 3, 4]
    summary = inspect(buffer, "--json")
    assert (summary["transitions"], summary["episodes"], summary["unfinished_episodes"]) == (20, 5, 2)
    assert summary["returns"] == {"mean": pytest.approx(17 / 3), "min": 5, "max": 6}  # not the first two
    assert summary["action_counts"] == {str(a): int((buffer.actions == a).sum()) for a in range(3)}


def test_a_gap_cuts_an_episode_and_an_exactly_full_ring_has_lost_nothing():
    buffer = filled(Counter(5), steps=7, size=12)
    replaybank.warm_up(buffer, 1, vector(Counter(5)), None, warmup_steps=5)
    episodes = timeline_of(buffer).episodes
    assert (episodes.starts.tolist(), episodes.whole.tolist()) == ([0, 7, 5], [True, True, False])


def test_a_partly_full_buffer_is_compared_transition_for_transition(inspect):
    vectors = inspect(filled(Counter(), steps=10), "--json")
    assert vectors["nbytes_in_use"] == 10 * (2 * 12 + 3)  # a byte each: action, reward and flags
    assert vectors["sb3_nbytes_in_use"] == 10 * (2 * 12 + 8 + 12)

    buffer = filled(Picture(shape=(84, 84, 1)), steps=100, size=10_000)
    images, plain = (
        inspect(buffer, "--json"),
        ReplayBuffer(100, buffer.observation_space, buffer.action_space),
    )
    assert images["sb3_nbytes_in_use"] == sum(
        x.nbytes for x in vars(plain).values() if isinstance(x, np.ndarray)
    )
    assert images["nbytes"] - images["nbytes_in_use"] == pytest.approx(9900 * 3, abs=20)
    assert sum(images["memory"].values()) == images["nbytes"]


BOX = spaces.Box(-1, 1, (2,))
KINDS = {
    "images": (lambda: filled(Picture(), Picture(), steps=300, n_steps=3, prioritized=True), 300, 60),
    "continuous": (lambda: filled(Counter(None, action_space=BOX), steps=9), 9, 0),
    "nan": (lambda: filled(Counter(reward=np.nan), steps=5), 5, 1),
    "dict": (lambda: filled(Goals(), steps=12, cls=replaybank.CompressedDictReplayBuffer), 12, 2),
    "her": (lambda: filled(Goals(), steps=12, cls=replaybank.CompressedHerReplayBuffer, env=None), 12, 2),
    "memory-saving": (
        lambda: filled(
            Picture(), steps=12, size=8, optimize_memory_usage=True, handle_timeout_termination=False
        ),
        8,
        1,
    ),
    "record": (lambda: recorded(replaybank.RecordBuffer), 4, 0),
    "frameless": (lambda: recorded(replaybank.FramelessRecordBuffer), 4, 0),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_is_described_and_drawn(inspect, kind):
    build, transitions, episodes = KINDS[kind]
    buffer = build()
    assert ("Plain arrays" if kind in ("record", "frameless") else "SB3's buffer") in inspect(buffer)
    summary = inspect(buffer, "--json", "--plot")
    assert (summary["transitions"], summary["episodes"]) == (transitions, episodes)
    with Image.open("inspect.png") as picture:
        assert picture.format == "PNG" and np.asarray(picture.convert("L")).std() > 10


@pytest.mark.parametrize(
    ("build", "transitions"),
    [
        (lambda: filled(Picture(), steps=0), 0),
        (replaybank.RecordBuffer, 0),
        (lambda: replaybank.Bank.for_env(Picture(), 5), 0),
        (lambda: recorded(replaybank.DummyRecordBuffer), 7),
    ],
)
def test_a_buffer_that_holds_nothing(inspect, build, transitions):
    assert "Transitions" in inspect(build())
    assert inspect(build(), "--json")["transitions"] == transitions
    assert "nothing to plot" in inspect(build(), "--plot", code=1)


def gif_frames(path, scale=32):
    with Image.open(path) as gif:
        return [np.asarray(frame.convert("RGB"))[::scale, ::scale] for frame in ImageSequence.Iterator(gif)]


def test_a_gif_is_the_episode_across_the_end_of_the_ring(inspect):
    buffer = filled(Picture(name=8), Picture(name=9), steps=32, size=24)
    inspect(buffer, "--episode", 5, "--gif", "new/play.gif")
    assert [frame[0, :3, 0].tolist() for frame in gif_frames("new/play.gif")] == [[9, 2, t] for t in range(6)]
    assert "episodes 0 to 7" in inspect(buffer, "--episode", 8, "--gif", "a.gif", code=1)


def test_a_record_plays_in_colour_from_its_oldest_step(inspect):
    inspect(recorded(replaybank.RecordBuffer), "--episode", 0, "--gif", "a.gif")
    assert [frame[0, 0].tolist() for frame in gif_frames("a.gif")] == [
        [step, 9, 200] for step in (3, 4, 5, 6)
    ]


@pytest.mark.parametrize(
    ("shape", "newest"),
    [
        ((9, 7), np.s_[:]),
        ((4, 9, 7), np.s_[:, 3]),
        ((9, 7, 4), np.s_[..., 3]),
        ((9, 7, 6), np.s_[..., 3:]),
        ((4, 9, 7, 3), np.s_[:, 3]),
        ((10, 10, 10), np.s_[..., 9]),
        ((8, 8, 16), np.s_[..., 15]),
        ((16, 8, 8), np.s_[:, 15]),
    ],
)
def test_the_newest_frame_of_each_layout(shape, newest):
    observations = np.random.default_rng(0).random((2, *shape))
    assert np.array_equal(newest_frames(observations), observations[newest])


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float32])
@pytest.mark.parametrize(("channels", "first"), [(4, False), (6, False), (10, False), (7, True)])
def test_masks_like_minatars_get_a_colour_for_each_channel(inspect, channels, first, dtype):
    grids = np.zeros((2, 10, 10, channels), dtype)
    for step, channel in np.ndindex(2, channels):
        grids[step, 2 + step, channel, channel] = 1
    grids = np.moveaxis(grids, 3, 1) if first else grids
    bank = replaybank.Bank(5, spaces.Box(0, 1, grids.shape[1:], dtype), spaces.Discrete(2))
    bank.add(grids[0], 0, 0.0, grids[1], True, False)
    inspect(bank, "--episode", 0, "--gif", "a.gif")
    frames = gif_frames("a.gif", scale=25)
    assert len(frames) == 2
    for step, frame in enumerate(frames):
        assert np.argwhere(frame.any(2)).tolist() == [[2 + step, column] for column in range(channels)]
        assert len(np.unique(frame[2 + step, :channels], axis=0)) == channels


def nested_bank(images=True, **options):
    """Two environments that reset one step late, so that their transitions do not alternate."""
    picture = Picture().observation_space if images else spaces.Discrete(256)
    space = spaces.Dict({"$a_$": spaces.Tuple([spaces.Discrete(99), spaces.Dict(camera=picture)])})

    def nested(env):
        def observe(obs):
            return {"$a_$": (int(obs[0, 2, 0]), {"camera": obs if images else int(obs[0, 0, 0])})}

        env = gym.wrappers.TransformObservation(env, observe, space)
        env.action_space = spaces.Dict({"$b_$": BOX, "fire": spaces.Discrete(2)})
        return env

    envs = gym.vector.SyncVectorEnv([lambda: nested(Picture(7, name=8)), lambda: nested(Picture(2, name=9))])
    bank = replaybank.Bank.for_env(envs, 30, fields={"value": spaces.Box(0, 1, ())}, **options)
    obs, _ = envs.reset(seed=0)
    for _ in range(26):
        action = envs.action_space.sample()
        next_obs, reward, terminated, truncated, _ = envs.step(action)
        bank.add(obs, action, reward, next_obs, terminated, truncated, value=np.zeros(2))
        obs = next_obs
    return bank


@pytest.mark.parametrize("images", [True, False])
def test_a_bank_with_nested_spaces_and_fields(inspect, images):
    bank = nested_bank(images, prioritized=True)
    summary, returns = inspect(bank, "--json", "--plot"), [each.total_reward for each in bank.episodes]
    assert summary.keys() == inspect(filled(Counter(), steps=1), "--json").keys()
    assert [summary[key] for key in ("kind", "transitions", "capacity", "n_envs")] == ["bank", 30, 30, 2]
    assert summary["returns"] == {"mean": pytest.approx(np.mean(returns)), "min": 2, "max": 7}
    assert (summary["unfinished_episodes"], summary["action_counts"]) == (1, None)
    assert summary["fields"] == {"value": "Box(0.0, 1.0, (), float32)"}
    table = " ".join(inspect(bank).split())
    assert all(row in table for row in ("Kind bank, prioritized", "Field value Box", "Plain arrays"))


def test_a_bank_with_no_capacity(inspect):
    bank = replaybank.Bank(None, spaces.Discrete(2), spaces.Discrete(2))
    bank.add_episode([0, 1, 0], [0, 1], [1, 1], terminated=True)
    summary = inspect(bank, "--json", "--plot")
    assert (summary["transitions"], summary["capacity"]) == (2, None)
    assert summary["sb3_nbytes"] == summary["sb3_nbytes_in_use"] > 0 < summary["nbytes_in_use"]
    assert all(row in inspect(bank) for row in ("Memory", "  rewards", "Plain arrays"))


def test_several_rewards_and_discounts(inspect):
    bank = replaybank.Bank(9, spaces.Discrete(2), spaces.Discrete(2), reward_space=spaces.Box(0, 9, (2,)))
    bank.add_episode([0, 1, 0], [0, 1], [[1, 4], [2, 4]], terminated=True, discount=0.5)
    summary = inspect(bank, "--json", "--plot")
    assert summary["returns"]["mean"] == 11 and [x["max"] for x in summary["returns_by_entry"]] == [3, 8]
    table = " ".join(inspect(bank).split())
    assert all(row in table for row in ("a discount for each step", "of reward 1 mean 8", "Rewards Box"))


def test_a_return_has_the_last_reward_of_a_time_limit_with_no_final_observation(inspect):
    bank = replaybank.Bank(9, spaces.Discrete(9), spaces.Discrete(2), n_envs=1, autoreset="no_final_obs")
    for t, reward in enumerate([1.0, 2.0, 4.0]):
        bank.add([t], [0], [reward], [(t + 1) % 3], [False], [t == 2])
    assert inspect(bank, "--json")["returns"]["mean"] == 7


def test_a_banks_episodes_are_numbered_as_in_python(inspect):
    bank = nested_bank()
    for number, episode in enumerate(bank.episodes):
        inspect(bank, "--episode", number, "--gif", "a.gif")
        played = episode.obs[:]["$a_$"][1]["camera"]
        np.testing.assert_array_equal(np.array(gif_frames("a.gif"))[..., :1], played)
    assert number > 4


def test_a_bank_on_disk_is_read_while_its_writer_is_open_and_left_as_it_was(inspect, tmp_path, capsys):
    bank = nested_bank(directory=(folder := tmp_path / "bank"))
    bank.flush()
    files, expected = {path: path.read_bytes() for path in folder.iterdir()}, inspect(bank, "--json")
    assert command("inspect", folder, "--json", "--plot", "--episode", 0, "--gif", "a.gif") == 0
    summary = json.loads(capsys.readouterr().out)
    for key in ("kind", "transitions", "episodes", "returns", "observation_space", "fields", "sb3_nbytes"):
        assert summary[key] == expected[key]
    assert (summary["on_disk"], expected["on_disk"]) == (True, False)
    assert summary["snapshot_bytes"] == sum(map(len, files.values()))
    assert len(gif_frames("a.gif")) == len(bank.episodes[0].obs)
    assert command("inspect", folder) == 0
    assert "Files" in capsys.readouterr().out
    assert files == {path: path.read_bytes() for path in folder.iterdir()}


def test_floats_are_stretched():
    assert as_bytes(np.array([-1, 0, 3, np.nan, np.inf])).tolist() == [0, 64, 255, 0, 255]


def test_mistakes(inspect, tmp_path, capsys):
    buffer = filled(Counter(), steps=5)
    assert "go together" in inspect(buffer, "--episode", 0, code=1)
    assert "no images" in inspect(buffer, "--episode", 0, "--gif", "a.gif", code=1)
    assert ".png file" in inspect(buffer, "--plot", "$a_b$.safetensors", code=1)
    (tmp_path / "notes").write_text("This is no snapshot.")
    for path, message in [
        ("notes", "not a replaybank snapshot"),
        ("gone", "no file"),
        (".", "neither a run"),
    ]:
        assert command("inspect", path) == 1
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(("algo", "transitions"), [("dqn", 16), ("ppo", 0)])
def test_a_run_folder(tmp_path, capsys, algo, transitions):
    assert command("train", COUNTER, "--steps", 16, "--algo", algo, "--n-envs", 2, "--out", tmp_path) == 0
    for path in (tmp_path / "checkpoints/step-000000000016", tmp_path / "checkpoints", tmp_path):
        assert command("inspect", path) == 0
        assert algo.upper() in capsys.readouterr().out
        assert command("inspect", path, "--json") == 0
        summary = json.loads(capsys.readouterr().out)
        assert (summary["transitions"], summary["run"]["steps"]) == (transitions, 16)
    assert summary["run"]["scores"] == [5.0] * 5
