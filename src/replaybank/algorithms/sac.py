"""SAC with prioritized replay."""

import torch as th
from stable_baselines3 import SAC

from replaybank.algorithms.prioritized import Prioritized, Replay, Watchers


class PrioritizedSAC(Prioritized, SAC):
    """SB3's `SAC`, with its arguments. A priority is the mean of the critics' absolute TD errors.

    Importance weights apply to the critics' loss, not to the actor's or the entropy coefficient's.
    Set `alpha` and the first `beta` in `replay_buffer_kwargs`. `beta` reaches 1 when training ends.
    """

    def _watchers(self, replay: Replay) -> Watchers:
        def see_gradient(gradient: th.Tensor) -> th.Tensor:
            # A critic's loss is half its mean squared error, whose gradient is the error over the batch size.
            replay.errors.append(gradient.abs() * len(gradient))
            return replay.weigh(gradient)

        def see_critics(values: tuple[th.Tensor, ...]) -> None:
            if not replay.errors:  # once the critics have learned, they are called again for the actor's loss
                for each in values:
                    each.register_hook(see_gradient)

        return {self.critic: see_critics}
