"""SBX (SB3 in JAX) on our buffers. Its own buffers are the oracle."""

import jax
import numpy as np
import pytest
import sbx
import stable_baselines3

import replaybank
from replaybank import ResumeCallback
from tests.scripted import Picture, vector

OURS = {"replay_buffer_class": replaybank.CompressedReplayBuffer}


def dqn(**options):
    env = vector(*(Picture(7, name, shape=(36, 36, 1)) for name in range(2)))
    small = {"buffer_size": 40, "learning_starts": 16, "batch_size": 4, "target_update_interval": 8}
    return sbx.DQN("CnnPolicy", env, seed=0, gamma=0.9, policy_kwargs={"net_arch": [8]}, **small | options)


def sac(width=8, **options):
    small = {"buffer_size": 40, "learning_starts": 8, "batch_size": 4, "policy_kwargs": {"net_arch": [width]}}
    return sbx.SAC("MlpPolicy", "Pendulum-v1", seed=0, **small | options)


def leaves(model):
    states = [
        value for owner in (model, model.policy) for name, value in vars(owner).items() if "_state" in name
    ]
    return [np.array(leaf) for leaf in jax.tree.leaves(states)]


def same(first, second):
    return len(first) == len(second) > 0 and all(map(np.array_equal, first, second))


@pytest.mark.filterwarnings("ignore:.*custom `replay_buffer_class`")
@pytest.mark.parametrize("options", [{"n_steps": 3}, {"replay_buffer_kwargs": {"n_steps": 3}}])
def test_n_step_training_ends_with_the_weights_of_sbxs_own_buffer(options):
    ours = dqn(**OURS, **options)
    before = leaves(ours)
    trained = leaves(ours.learn(64))
    assert same(trained, leaves(dqn(n_steps=3).learn(64))) and not same(trained, before)


def test_sac_trains_as_on_its_own_buffer_and_a_checkpoint_restores(tmp_path):
    first = sac(**OURS).learn(24, ResumeCallback(tmp_path))
    assert same(leaves(first), leaves(sac().learn(24)))

    second, checkpoints = sac(**OURS), ResumeCallback(tmp_path)
    assert not same(leaves(first), leaves(second))
    assert checkpoints.restore(second) == 24
    assert same(leaves(first), leaves(second)) and np.array_equal(first.policy.key, second.policy.key)
    assert np.array_equal(first.replay_buffer.actions, second.replay_buffer.actions)
    second.learn(8, checkpoints, reset_num_timesteps=False)
    assert (second._n_updates, second.policy.qf_state.step) == (24, 24)

    with pytest.raises(ValueError, match=r"shape of policy\.\w+_state"):
        ResumeCallback(tmp_path).restore(sac(9, **OURS))
    with pytest.raises(ValueError, match="of an SBX model"):
        ResumeCallback(tmp_path).restore(stable_baselines3.SAC("MlpPolicy", "Pendulum-v1", buffer_size=40))
    (path,) = tmp_path.glob("*/weights.msgpack")
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match=r"weights\.msgpack is damaged"):
        ResumeCallback(tmp_path).restore(second)
