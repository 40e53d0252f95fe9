"""An episode's `meta` as Minari's metadata, and back."""

import json
from collections.abc import Collection
from typing import Any

from replaybank.bank.bookkeeping import metas

_META = "replaybank_meta"  # all of it as JSON, since HDF5's attributes cannot hold every value
_DERIVED = {"id", "total_steps", *(f"rewards_{name}" for name in ("sum", "mean", "std", "max", "min"))}


def metadata_of(meta: dict[str, Any]) -> dict[str, Any]:
    seed = meta.get("seed")
    return {_META: json.dumps(meta)} | ({"seed": seed} if type(seed) is int and 0 <= seed < 1 << 63 else {})


def meta_of(metadata: dict[str, Any], keys: Collection[str] | None) -> dict[str, Any]:
    """Without what Minari works out from the steps. A value that JSON lacks, such as NaN, becomes text."""
    own = json.loads(metadata.get(_META, "{}"))
    meta = (
        metas.as_json({key: value for key, value in metadata.items() if key not in (_META, *_DERIVED)}) | own
    )
    if keys is not None:
        meta = {key: value for key, value in meta.items() if key in keys}
    try:
        metas.encoded(meta)
    except ValueError as error:
        raise ValueError(
            f"Cannot import the metadata of episode {metadata.get('id')}. A bank keeps up to "
            f"{metas.MAX_BYTES:,} bytes of valid JSON for each. Pass some of {list(meta)} as meta_keys."
        ) from error
    return meta
