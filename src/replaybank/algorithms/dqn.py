"""DQN with prioritized replay."""

from stable_baselines3 import DQN

from replaybank.algorithms.prioritized import Prioritized, Replay, Watchers, watch_q_learning


class PrioritizedDQN(Prioritized, DQN):
    """SB3's `DQN` with prioritized replay. A transition's priority is its absolute TD error.

    The arguments are the parent's. Its `n_steps` and `gamma` are passed on to the buffer.

    :param replay_buffer_kwargs: may set `alpha` and the first `beta`, which increases linearly to 1
    :raises ValueError: if the buffer has no priorities, or another `n_steps` or `gamma` than the model

    Example::

        model = PrioritizedDQN("MlpPolicy", "CartPole-v1", replay_buffer_kwargs={"alpha": 0.5})
        model.learn(120)
    """

    def _watchers(self, replay: Replay) -> Watchers:
        return watch_q_learning(replay, self.q_net, self.q_net_target, self.gamma, lambda values: values)
