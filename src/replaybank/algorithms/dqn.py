"""DQN with prioritized replay."""

from stable_baselines3 import DQN

from replaybank.algorithms.prioritized import Prioritized, Replay, Watchers, watch_q_learning


class PrioritizedDQN(Prioritized, DQN):
    """SB3's `DQN`, with its arguments. A transition's priority is its absolute TD error.

    Set `alpha` and the first `beta` in `replay_buffer_kwargs`. `beta` reaches 1 when training ends.
    """

    def _watchers(self, replay: Replay) -> Watchers:
        return watch_q_learning(replay, self.q_net, self.q_net_target, self.gamma, lambda values: values)
