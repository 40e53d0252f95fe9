"""QR-DQN with prioritized replay."""

from typing import TYPE_CHECKING

from replaybank._extras import require
from replaybank.algorithms.prioritized import Prioritized, Replay, Watchers, watch_q_learning

if TYPE_CHECKING:
    import sb3_contrib
else:
    sb3_contrib = require("sb3_contrib", "contrib")


class PrioritizedQRDQN(Prioritized, sb3_contrib.QRDQN):
    """sb3-contrib's `QRDQN`, with its arguments. A priority is the absolute TD error of the quantiles' mean.

    Set `alpha` and the first `beta` in `replay_buffer_kwargs`. `beta` reaches 1 when training ends.
    """

    def _watchers(self, replay: Replay) -> Watchers:
        networks = self.quantile_net, self.quantile_net_target
        return watch_q_learning(replay, *networks, self.gamma, lambda quantiles: quantiles.mean(1))
