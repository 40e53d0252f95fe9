"""A compressed replay buffer and Atari environments for Tianshou. Needs the `tianshou` extra."""

from replaybank._extras import require

require("tianshou", "tianshou")

from replaybank.adapters.tianshou.buffer import (  # noqa: E402
    CompressedCollectorFactory,
    CompressedVectorReplayBuffer,
)
from replaybank.adapters.tianshou.envs import (  # noqa: E402
    AtariEnvFactory,
    AtariEpochStopCallback,
    make_atari_env,
)

__all__ = [
    "AtariEnvFactory",
    "AtariEpochStopCallback",
    "CompressedCollectorFactory",
    "CompressedVectorReplayBuffer",
    "make_atari_env",
]
