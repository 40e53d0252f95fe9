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
    """For MaskablePPO's `rollout_buffer_class`."""


class CompressedMaskableDictRolloutBuffer(CompressedRollouts, maskable.MaskableDictRolloutBuffer):  # type: ignore[misc]
    """For MaskablePPO's `rollout_buffer_class`, with Dict observations."""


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
    """For RecurrentPPO, which takes no buffer class: `replaybank.compress_rollouts` swaps it in."""


class CompressedRecurrentDictRolloutBuffer(_Recurrent, recurrent.RecurrentDictRolloutBuffer):  # type: ignore[misc]
    """The same for Dict observations."""
