"""SAC with prioritized replay."""

import torch as th
from stable_baselines3 import SAC

from replaybank.algorithms.prioritized import Prioritized, Replay, Watchers


class PrioritizedSAC(Prioritized, SAC):
    """SB3's `SAC` with prioritized replay. A priority is the mean of the critics' absolute TD errors.

    Importance weights apply to the critics' loss, not to the actor's or the entropy coefficient's.
    The arguments are the parent's. Its `n_steps` and `gamma` are passed on to the buffer.

    :param replay_buffer_kwargs: may set `alpha` and the first `beta`, which increases linearly to 1
    :raises ValueError: if the buffer has no priorities, or another `n_steps` or `gamma` than the model

    Example::

        model = PrioritizedSAC("MlpPolicy", "Pendulum-v1", replay_buffer_kwargs={"alpha": 0.5})
        model.learn(120)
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
