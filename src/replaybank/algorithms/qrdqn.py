"""QR-DQN with prioritized replay."""

from typing import TYPE_CHECKING

from replaybank._extras import require
from replaybank.algorithms.prioritized import Prioritized, Replay, Watchers, watch_q_learning

if TYPE_CHECKING:
    import sb3_contrib
else:
    sb3_contrib = require("sb3_contrib", "contrib")


class PrioritizedQRDQN(Prioritized, sb3_contrib.QRDQN):
    """sb3-contrib's `QRDQN` with prioritized replay, by the absolute TD error of the quantiles' mean.

    The arguments are the parent's. Its `n_steps` and `gamma` are passed on to the buffer.

    :param replay_buffer_kwargs: may set `alpha` and the first `beta`, which increases linearly to 1
    :raises ValueError: if the buffer has no priorities, or another `n_steps` or `gamma` than the model

    Example::

        model = PrioritizedQRDQN("MlpPolicy", "CartPole-v1", replay_buffer_kwargs={"alpha": 0.5})
        model.learn(120)
    """

    def _watchers(self, replay: Replay) -> Watchers:
        networks = self.quantile_net, self.quantile_net_target
        return watch_q_learning(replay, *networks, self.gamma, lambda quantiles: quantiles.mean(1))
