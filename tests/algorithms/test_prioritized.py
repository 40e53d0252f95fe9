import copy
import warnings

import numpy as np
import pytest
import torch as th
from sb3_contrib import QRDQN
from sb3_contrib.common.utils import quantile_huber_loss
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.buffers import ReplayBuffer
from torch.nn import functional as F

import replaybank
from replaybank import PrioritizedDQN, PrioritizedQRDQN, PrioritizedSAC
from tests.algorithms.pixels import build, chase, weights

PARENTS = {PrioritizedDQN: DQN, PrioritizedQRDQN: QRDQN, PrioritizedSAC: SAC}
each_algorithm = pytest.mark.parametrize("algorithm", PARENTS)


def make(algorithm, n_envs=1, keyed=False, **kwargs):
    env = chase(n_envs, continuous=issubclass(algorithm, SAC), keyed=keyed)
    policy_kwargs = {"n_quantiles": 5} if issubclass(algorithm, QRDQN) else {}
    defaults = {"buffer_size": 64, "learning_starts": 16, "batch_size": 8, "train_freq": 4, "gamma": 0.9}
    policy_kwargs |= kwargs.pop("policy_kwargs", {})
    return build(algorithm, env, policy_kwargs, **defaults | kwargs)


def filled(algorithm, **kwargs):
    """A model that has played and not yet learned."""
    return make(algorithm, learning_starts=100, **kwargs).learn(40)


def replaying(model, batch):
    """Make the model's buffer always give this batch, and collect the priorities that it is sent."""
    sent = []
    model.replay_buffer.sample = lambda *args, **kwargs: batch
    model.replay_buffer.update_priorities = lambda *update: sent.append(update)
    return sent


@each_algorithm
@pytest.mark.parametrize("n_steps", [1, 3])
def test_equal_weights_give_the_parents_steps_bit_for_bit(algorithm, n_steps):
    options = {"n_steps": n_steps, "target_update_interval": 2}
    ours, parent = filled(algorithm, **options), filled(PARENTS[algorithm], **options)
    batch, before = ours.replay_buffer.sample(8), weights(ours)
    assert (batch.weights == 1).all()
    for model in (ours, parent):
        replaying(model, batch)
        th.manual_seed(1)
        model.train(gradient_steps=3, batch_size=8)
    assert th.equal(weights(ours), weights(parent))
    assert not th.equal(weights(ours), before)


def written_out(model, batch):
    """The network that learns values, its loss for each transition, and the absolute TD errors."""
    policy, rows = copy.deepcopy(model.policy), th.arange(len(batch.actions))
    reach = (1 - batch.dones) * (model.gamma if batch.discounts is None else batch.discounts)
    if isinstance(model, DQN):
        value = policy.q_net(batch.observations)[rows, batch.actions[:, 0], None]
        best = policy.q_net_target(batch.next_observations).max(1, keepdim=True).values
        target = (batch.rewards + reach * best).detach()
        return policy.q_net, F.smooth_l1_loss(value, target, reduction="none")[:, 0], (value - target).abs()
    if isinstance(model, QRDQN):
        value = policy.quantile_net(batch.observations)[rows, :, batch.actions[:, 0]]
        ahead = policy.quantile_net_target(batch.next_observations)
        target = (batch.rewards + reach * ahead[rows, :, ahead.mean(1).argmax(1)]).detach()
        losses = th.stack([quantile_huber_loss(value[None, row], target[None, row]) for row in rows])
        return policy.quantile_net, losses, (value - target).mean(1, keepdim=True).abs()
    policy.actor.action_log_prob(batch.observations)  # draws the noise that SAC draws first
    action, log_prob = policy.actor.action_log_prob(batch.next_observations)
    ahead = th.minimum(*policy.critic_target(batch.next_observations, action)) - log_prob[:, None]
    errors = (
        th.cat(policy.critic(batch.observations, batch.actions), 1) - (batch.rewards + reach * ahead).detach()
    )
    return policy.critic, 0.5 * errors.square().sum(1), errors.abs().mean(1, keepdim=True)


@each_algorithm
@pytest.mark.parametrize("n_steps", [1, 3])
def test_a_step_follows_the_weighted_loss_and_reports_its_errors(algorithm, n_steps):
    unclipped = {} if algorithm is PrioritizedSAC else {"max_grad_norm": 1e9}
    descent = {"learning_rate": 1.0, "policy_kwargs": {"optimizer_class": th.optim.SGD}}
    model = filled(algorithm, n_steps=n_steps, **descent, **unclipped)
    batch = model.replay_buffer.sample(8)._replace(weights=th.linspace(0, 1, 8)[:, None])
    th.manual_seed(1)
    network, losses, errors = written_out(model, batch)
    parameters = list(network.parameters())
    weighted = th.autograd.grad((losses * batch.weights[:, 0]).mean(), parameters, retain_graph=True)
    unweighted = th.autograd.grad(losses.mean(), parameters)

    sent = replaying(model, batch)
    th.manual_seed(1)
    model.train(gradient_steps=1, batch_size=8)
    learned = getattr(model, {DQN: "q_net", QRDQN: "quantile_net", SAC: "critic"}[PARENTS[algorithm]])
    step = [old - new for old, new in zip(parameters, learned.parameters(), strict=True)]
    th.testing.assert_close(step, list(weighted))
    assert not th.allclose(step[-1], unweighted[-1], atol=1e-3)
    [(indices, priorities)] = sent
    assert indices is batch.indices
    th.testing.assert_close(priorities, errors.detach())


def test_weights_leave_sacs_actor_loss_alone():
    def actor_after(weight):
        model = filled(PrioritizedSAC)
        model.critic.optimizer.step = lambda: None
        replaying(model, model.replay_buffer.sample(8)._replace(weights=weight))
        model.train(gradient_steps=1, batch_size=8)
        return list(model.actor.parameters())

    th.testing.assert_close(actor_after(th.ones(8, 1)), actor_after(th.eye(8, 1)), rtol=0, atol=0)


def test_an_exact_prediction_keeps_a_priority_above_zero():
    model = filled(PrioritizedDQN)
    batch = model.replay_buffer.sample(8)
    exact = model.q_net(batch.observations).detach().gather(1, batch.actions)
    sent = replaying(model, batch._replace(rewards=exact, dones=th.ones(8, 1)))
    model.train(gradient_steps=1, batch_size=8)
    assert (sent[0][1] == 1e-6).all()


@each_algorithm
def test_every_gradient_step_updates_priorities_before_the_next_is_drawn(algorithm):
    model, calls = filled(algorithm), []
    buffer, sample = model.replay_buffer, model.replay_buffer.sample
    buffer.sample = lambda *args: calls.append("sample") or sample(*args)
    buffer.update_priorities = lambda *args: calls.append("update")
    model.train(gradient_steps=3, batch_size=8)
    assert calls == ["sample", "update"] * 3


@each_algorithm
@pytest.mark.parametrize("keyed", [False, True])
def test_learning_with_n_steps_is_quiet_and_anneals_beta(algorithm, keyed):
    given = {"alpha": 0.7, "beta": 0.5}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = make(algorithm, n_envs=2, keyed=keyed, n_steps=3, replay_buffer_kwargs=given)
        buffer, betas = model.replay_buffer, {}
        model.learn(100, lambda *_: betas.update({model.num_timesteps: buffer.beta}) or True)
    assert type(buffer).__name__ == ("CompressedDictReplayBuffer" if keyed else "CompressedReplayBuffer")
    assert (buffer.n_steps, buffer.gamma, buffer.alpha, model.n_steps) == (3, 0.9, 0.7, 3)
    assert (betas[10], betas[42], buffer.beta) == (0.5, pytest.approx(0.7), 1)
    assert len(buffer.sample(64).weights.unique()) > 5
    assert given == {"alpha": 0.7, "beta": 0.5}


@each_algorithm
def test_a_loaded_model_and_buffer_go_on_as_the_originals_would(algorithm, tmp_path):
    model = make(algorithm, n_steps=3).learn(40)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        loaded = algorithm.load(tmp_path / "model", model.get_env())
    loaded.load_replay_buffer(tmp_path / "buffer")
    loaded.set_logger(model.logger)
    before = weights(model)
    for each in (model, loaded):
        each.set_random_seed(1)
        each.train(gradient_steps=4, batch_size=8)
    assert th.equal(weights(loaded), weights(model))
    assert not th.equal(weights(model), before)
    assert algorithm.load(tmp_path / "model", gamma=0.5).replay_buffer.gamma == 0.5


def test_n_steps_may_be_given_to_the_buffer_instead():
    model = make(PrioritizedDQN, replay_buffer_kwargs={"n_steps": 3})
    assert (model.n_steps, model.replay_buffer.n_steps, model.replay_buffer.gamma) == (3, 3, 0.9)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"replay_buffer_class": ReplayBuffer}, "ReplayBuffer lacks"),
        ({"replay_buffer_kwargs": {"prioritized": False}}, "prioritized=True"),
        ({"n_steps": 3, "replay_buffer_kwargs": {"n_steps": 2}}, "same values"),
        ({"n_steps": 3, "replay_buffer_kwargs": {"gamma": 0.5}}, "same values"),
        ({"optimize_memory_usage": True}, "optimize_memory_usage"),
        ({"keyed": True, "replay_buffer_class": replaybank.CompressedHerReplayBuffer}, "HER"),
    ],
)
def test_unsuitable_buffers_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        make(PrioritizedDQN, **arguments)


@pytest.mark.parametrize(
    ("algorithm", "arguments", "message"),
    [
        (DQN, {}, "needs a buffer with priorities"),
        (DQN, {"replay_buffer_class": replaybank.CompressedReplayBuffer}, "needs a buffer with priorities"),
        (PrioritizedDQN, {"n_steps": 3}, "same values"),
    ],
)
def test_unsuitable_buffers_are_refused_later_too(algorithm, arguments, message, tmp_path):
    other, model = filled(algorithm, **arguments), filled(PrioritizedDQN)
    other.save_replay_buffer(tmp_path / "buffer")
    own = model.replay_buffer
    with pytest.raises(ValueError, match=message):
        model.load_replay_buffer(tmp_path / "buffer")
    assert model.replay_buffer is own
    model.replay_buffer = other.replay_buffer
    with pytest.raises(ValueError, match=message):
        model.train(1, 8)


def test_a_step_that_fails_leaves_the_model_as_it_was():
    model = filled(PrioritizedDQN)
    buffer = model.replay_buffer
    buffer.reset()
    with pytest.raises(ValueError, match="empty"):
        model.train(1, 8)
    assert model.replay_buffer is buffer
    assert not model.q_net._forward_hooks


def test_priorities_follow_the_errors():
    model = filled(PrioritizedDQN, learning_rate=0.0, replay_buffer_kwargs={"alpha": 1.0})
    model.replay_buffer.rewards[7] = 1000
    model.train(gradient_steps=1, batch_size=40)
    assert np.mean(model.replay_buffer.sample(100).indices == 7) > 0.9
