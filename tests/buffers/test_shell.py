"""SB3's attributes and habits, on a buffer that keeps none of them in SB3's way."""

import copy
import pickle

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import SAC
from stable_baselines3.common.buffers import DictRolloutBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.her import HerReplayBuffer

import replaybank
from replaybank import CompressedReplayBuffer
from tests.buffers.saved import LEAN, GoalPlay
from tests.interrupts import line_by_line
from tests.play import DictPlay, Play, assert_same, assert_same_samples, box

VECTOR = {"frame": (3,), "depth": 1, "kind": "noise"}


def pair(play, size, oracle=ReplayBuffer, **options):
    return play.build(CompressedReplayBuffer, size, **options), play.build(oracle, size, **options)


@pytest.mark.parametrize(("play", "options"), [({}, {}), (VECTOR, {}), (VECTOR, LEAN)], ids=str)
def test_an_interrupt_at_every_line_of_an_add(play, options):
    is_one_call = (play, options) == (VECTOR, {})  # so that no line runs once the commit has begun
    play = Play(n_envs=2, **play)
    ours, theirs = pair(play, 10, **options)
    play.fill(3, ours, theirs)
    stored = 0
    for line, interrupt in line_by_line():
        step = play.step()
        was_interrupted = interrupt(lambda: ours.add(*step))  # noqa: B023
        if ours.pos == theirs.pos:
            assert_same_samples(pickle.loads(pickle.dumps(ours)) if line % 9 == 0 else ours, theirs)
            ours.add(*step)
        else:
            stored += was_interrupted
        theirs.add(*step)
        assert_same_samples(ours, theirs)
    assert bool(stored) != is_one_call


def test_an_interrupt_at_every_line_of_the_other_buffers_adds():
    play, frames = GoalPlay(), Play((20, 28, 3), depth=1)
    her = [play.build(cls, 30, env=None) for cls in (replaybank.CompressedHerReplayBuffer, HerReplayBuffer)]
    rollouts = [play.build(cls, 4) for cls in (replaybank.CompressedDictRolloutBuffer, DictRolloutBuffer)]
    record, shown = replaybank.RecordBuffer((20, 28), 3, 5), []
    for line, interrupt in line_by_line():
        step, frame = play.step(), frames.draw()
        row = step[0], step[2], step[3], step[4], th.zeros(1), th.zeros(1)
        for (ours, theirs), arguments in ((her, step), (rollouts, row)):
            interrupt(lambda: ours.add(*arguments))  # noqa: B023
            if ours.pos == theirs.pos:
                ours.add(*arguments)
            theirs.add(*arguments)
            assert (ours.pos, ours.full) == (theirs.pos, theirs.full)
            assert_same(*(x.observations["observation"][: x.pos] for x in (ours, theirs)))
        assert_same(*((x.ep_start, x.ep_length) for x in her))
        for buffer in rollouts if rollouts[1].full else ():
            buffer.reset()
        interrupt(lambda: record.add(frame, line, 0))  # noqa: B023
        if record.pos == len(shown) % 5:
            record.add(frame, line, 0)
        shown.append(frame.transpose(2, 0, 1))
        assert_same(record.frames[line % 5], shown[-1])
        assert record.rewards[line % 5] == line


@pytest.mark.parametrize("batch_size", [10**8, -1, 2.0, "2"])
def test_a_bad_batch_size_is_named(batch_size):
    play = GoalPlay()
    for cls, options in [
        (replaybank.CompressedDictReplayBuffer, {}),
        (replaybank.CompressedHerReplayBuffer, {"env": 1}),
    ]:
        buffer = play.build(cls, 1e2, **options)
        play.fill(3, buffer)
        with pytest.raises(ValueError, match="batch_size"):
            buffer.sample(batch_size)


@pytest.mark.parametrize("play", [{}, VECTOR], ids=str)
@pytest.mark.parametrize("marked", [False, True])
def test_optimize_memory_usage_gives_the_true_next_observation_at_a_join(play, marked):
    play = Play(end=0, n_envs=2, **play)
    lean, true = play.build(CompressedReplayBuffer, 20, **LEAN), play.build(ReplayBuffer, 20)
    play.fill(13, lean, true)
    if marked:
        lean.mark_gap()
    play.reset()
    play.fill(4, lean, true)
    for buffer in (lean, pickle.loads(pickle.dumps(lean))):
        np.random.seed(0)
        ours = buffer._get_samples(rows := np.delete(np.arange(10), lean.pos).repeat(9))
        np.random.seed(0)
        assert_same(ours[:3], true._get_samples(rows)[:3])


def test_float64_observations_are_rounded_as_sb3_rounds_them():
    play = Play((4, 20, 28), np.float64, depth=1, kind="photo")
    play.space = box(play.space.shape, np.float32)
    ours, theirs = pair(play, 9)
    for _ in range(12):
        obs, next_obs, *rest = play.step()
        for buffer in (ours, theirs):
            buffer.add(obs / 7, next_obs / 7, *rest)
    assert_same_samples(ours, theirs)


def test_the_infos_of_a_gymnasium_vector_point_to_bank():
    play = Play(n_envs=2)
    with pytest.raises(ValueError, match=r"Bank\.for_env"):
        play.build(CompressedReplayBuffer, 8).add(
            *play.step()[:5], {"lives": np.ones(2), "_lives": np.ones(2)}
        )


class Doubled(CompressedReplayBuffer):
    def _get_samples(self, batch_inds, env=None):
        batch = super()._get_samples(batch_inds, env)
        return batch._replace(rewards=2 * batch.rewards)


def test_an_override_of_get_samples_is_called_with_priorities_too():
    play = Play(n_envs=3)
    ours, plain = (play.build(cls, 30, prioritized=True) for cls in (Doubled, CompressedReplayBuffer))
    play.fill(14, ours, plain)
    batches = []
    for buffer in (ours, plain):
        np.random.seed(0)
        batches.append(buffer.sample(40))
    assert_same(batches[0], batches[1]._replace(rewards=2 * batches[1].rewards))


def test_an_option_that_is_set_later_takes_effect_or_is_refused():
    play = Play()
    changed, built = (play.build(CompressedReplayBuffer, 8, prioritized=True, alpha=a) for a in (1, 0.5))
    play.fill(8, changed, built)
    for buffer in (changed, built):
        buffer.update_priorities(np.arange(8), np.arange(1, 9) ** 2)
    changed.alpha = 0.5
    play.fill(1, changed, built)
    assert_same_samples(pickle.loads(pickle.dumps(changed)), built)
    fixed = {"prioritized": False, "buffer_size": 9, "n_envs": 2, "compression_method": "none"}
    for name, value in (
        fixed | {"optimize_memory_usage": True, "alpha": 2, "n_steps": 0, "threads": 0}
    ).items():
        with pytest.raises(ValueError, match=name):
            setattr(changed, name, value)
    assert_same_samples(changed, built)


def test_a_view_refuses_changes_and_can_be_copied():
    play = DictPlay()
    buffer, rollout = (
        play.build(replaybank.CompressedDictReplayBuffer, 5),
        play.build(replaybank.CompressedDictRolloutBuffer, 5),
    )
    play.fill(5, buffer)
    rollout.add(play.step()[0], 0, 0, 0, th.zeros(1), th.zeros(1))
    for view in (buffer.observations["image"], rollout.observations["image"]):
        for change in (lambda v: v.__iadd__(1), lambda v: np.add(1, 1, out=v), lambda v: np.add.at(v, 0, 1)):
            with pytest.raises(TypeError, match="cannot be changed in place"):
                change(view)
        before, copies = view[:], [copy.deepcopy(view), pickle.loads(pickle.dumps(view))]
        play.fill(2, buffer)
        for each in copies:
            assert_same(each[:], before)


def test_small_images_are_compressed_where_that_is_smaller():
    play = Play((10, 10, 4), bool, depth=1, end=0.01, seed=1)
    ours, theirs = pair(play, 3000)
    play.fill(3000, ours, theirs)
    assert_same_samples(ours, theirs)
    assert ours.nbytes < ours.plain_nbytes / 5
    tiny = play.build(CompressedReplayBuffer, 10)
    assert tiny.nbytes <= tiny.plain_nbytes


def test_wide_arrays_are_made_when_asked_for_and_can_then_be_written():
    play = Play(n_envs=2, **VECTOR)
    ours, theirs = pair(play, 2000, NStepReplayBuffer, n_steps=3)
    play.fill(30, ours, theirs)
    narrow = ours.nbytes
    for buffer in (ours, theirs):
        buffer.actions[3] = -70_000
        buffer.rewards *= 2
        buffer.dones[5:8] = [[1], [0.5], [0]]
        buffer.timeouts = np.roll(buffer.timeouts, 1) * (np.arange(1000) < 29)[:, None].astype(np.float32)
    assert ours.nbytes == narrow + 2000 * 15
    assert_same_samples(ours, theirs, 300)
    assert_same_samples(pickle.loads(pickle.dumps(ours)), theirs, 300)
    assert ours.bank.get([10, 11]).terminated.tolist() == (theirs.timeouts[5] == 0).tolist()
    with pytest.raises(ValueError, match="must keep the shape"):
        ours.rewards = np.zeros(3)


def test_values_that_only_sb3s_wide_types_hold_are_kept():
    play = Play(n_envs=2)
    ours, theirs = pair(play, 20)
    play.fill(3, ours, theirs)
    obs, next_obs, *_ = play.step()
    for buffer in (ours, theirs):
        buffer.add(
            obs, next_obs, np.array([-1, 1 << 40]), [0, 0], [0.25, 0], [{}, {"TimeLimit.truncated": True}]
        )
    assert_same_samples(pickle.loads(pickle.dumps(ours)), theirs, 100)


@pytest.mark.parametrize("n_steps", [1, 3])
def test_episodes_are_known_whatever_n_steps_is(n_steps):
    play = Play(end=0)
    buffer = play.build(CompressedReplayBuffer, 30, n_steps=n_steps)
    for steps in (4, 2, 3):
        play.reset()
        play.fill(steps, buffer)
    assert [len(episode) for episode in buffer.bank.episodes] == [4, 2]
    assert np.flatnonzero(buffer.gaps).tolist() == [3, 5]


def test_a_converted_buffer_that_has_wrapped_has_no_false_first_step():
    play = Play(end=0)
    source = play.build(ReplayBuffer, 10)
    play.fill(13, source)
    source.dones[8] = 1
    assert len(replaybank.from_sb3(source).bank.episodes) == 0


def test_the_banks_generator_follows_the_global_seed():
    drawn = []
    for seed in (0, 0, 1):
        np.random.seed(seed)
        buffer = CompressedReplayBuffer(50, Play().space, spaces.Discrete(5))
        Play().fill(50, buffer)
        drawn.append(buffer.bank.sample(9).id.tolist())
    assert drawn[0] == drawn[1] != drawn[2]


@pytest.mark.parametrize(
    "options", [{}, {"optimize_memory_usage": True, "handle_timeout_termination": False}]
)
def test_a_new_buffer_that_is_said_to_be_full_samples_zeros(options):
    play = Play(n_envs=2)
    ours, theirs = (play.build(cls, 20, **options) for cls in (CompressedReplayBuffer, ReplayBuffer))
    ours.full = theirs.full = True
    assert_same_samples(ours, theirs)


def test_a_bank_that_was_taken_earlier_sees_writes_to_dones():
    play = Play()
    buffer = play.build(CompressedReplayBuffer, 20)
    play.fill(5, buffer)
    bank = buffer.bank
    for done in (1, 0):
        buffer.dones[2], buffer.timeouts[2] = done, 0
        assert bank.get([2]).terminated == done


@pytest.mark.filterwarnings("error")
def test_a_buffer_that_is_given_both_n_steps_and_gamma_gets_no_warning():
    options = {"n_steps": 4, "gamma": 0.95}
    model = SAC(
        "MlpPolicy",
        "Pendulum-v1",
        buffer_size=9,
        replay_buffer_class=CompressedReplayBuffer,
        replay_buffer_kwargs=options,
    )
    assert model.replay_buffer.gamma == 0.95 != model.gamma
