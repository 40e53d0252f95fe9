"""A compressed storage for TorchRL's replay buffers. Needs the `torchrl` extra."""

from replaybank._extras import require

require("torchrl", "torchrl")

from replaybank.adapters.torchrl.storage import CompressedStorage  # noqa: E402

__all__ = ["CompressedStorage"]
