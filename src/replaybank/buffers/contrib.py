"""The rollout buffers of sb3-contrib's MaskablePPO and RecurrentPPO."""

from typing import TYPE_CHECKING, Any

from gymnasium import spaces

from replaybank._extras import require
from replaybank.buffers.rollout import CompressedRollouts

if TYPE_CHECKING:
    from sb3_contrib.common.maskable import buffers as maskable
    from sb3_contrib.common.recurrent import buffers as recurrent
else:
    maskable = require("sb3_contrib.common.maskable.buffers", "contrib")
    recurrent = require("sb3_contrib.common.recurrent.buffers", "contrib")


class CompressedMaskableRolloutBuffer(CompressedRollouts, maskable.MaskableRolloutBuffer):  # type: ignore[misc]
    """sb3-contrib's `MaskableRolloutBuffer`, with the arguments and errors of `CompressedRolloutBuffer`.

    Example::

        from sb3_contrib import MaskablePPO

        model = MaskablePPO("MlpPolicy", "CartPole-v1", rollout_buffer_class=CompressedMaskableRolloutBuffer)
    """


class CompressedMaskableDictRolloutBuffer(CompressedRollouts, maskable.MaskableDictRolloutBuffer):  # type: ignore[misc]
    """`CompressedMaskableRolloutBuffer` for `Dict` observations.

    Example::

        from sb3_contrib import MaskablePPO

        env = SimpleMultiObsEnv()
        model = MaskablePPO("MultiInputPolicy", env, rollout_buffer_class=CompressedMaskableDictRolloutBuffer)
    """


class _Recurrent(CompressedRollouts):
    _WHY_HOST_ONLY = "RecurrentPPO cuts and pads its sequences on the host"

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        hidden_state_shape: tuple[int, int, int, int],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            buffer_size,
            observation_space,
            action_space,
            *args,
            hidden_state_shape=hidden_state_shape,
            **kwargs,
        )


class CompressedRecurrentRolloutBuffer(_Recurrent, recurrent.RecurrentRolloutBuffer):  # type: ignore[misc]
    """sb3-contrib's `RecurrentRolloutBuffer`. RecurrentPPO takes no buffer class, so use `compress_rollouts`.

    :param buffer_size: the number of steps of each environment in a rollout
    :param observation_space: of one environment
    :param action_space: of one environment
    :param hidden_state_shape: the steps, LSTM layers, environments and hidden units
    :param args: the further arguments of `CompressedRolloutBuffer`
    :param kwargs: the same, by name
    :raises ValueError: if `storage_device` is given

    Example::

        from sb3_contrib import RecurrentPPO

        model = replaybank.compress_rollouts(RecurrentPPO("MlpLstmPolicy", "CartPole-v1"))
        assert isinstance(model.rollout_buffer, CompressedRecurrentRolloutBuffer)
    """


class CompressedRecurrentDictRolloutBuffer(_Recurrent, recurrent.RecurrentDictRolloutBuffer):  # type: ignore[misc]
    """`CompressedRecurrentRolloutBuffer` for `Dict` observations.

    Example::

        from sb3_contrib import RecurrentPPO

        model = replaybank.compress_rollouts(RecurrentPPO("MultiInputLstmPolicy", SimpleMultiObsEnv()))
        assert isinstance(model.rollout_buffer, CompressedRecurrentDictRolloutBuffer)
    """
