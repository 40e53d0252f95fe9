"""A bank's methods, for use inside `jax.jit` and `lax.scan`. Needs the `jax` extra."""

from replaybank._extras import require

require("jax", "jax")

from replaybank.adapters.jax.adding import add  # noqa: E402
from replaybank.adapters.jax.ids import pack_ids, unpack_ids  # noqa: E402
from replaybank.adapters.jax.sampling import sample, sample_sequences  # noqa: E402
from replaybank.adapters.jax.updating import update, update_priorities  # noqa: E402

__all__ = ["add", "pack_ids", "sample", "sample_sequences", "unpack_ids", "update", "update_priorities"]
