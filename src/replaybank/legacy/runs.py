"""The JSON records of earlier run folders, turned into today's. docs/internals.md lists the versions.

`run.json` needs nothing: each version only added keys, and an absent key means what older runs did.
"""

from typing import Any


def upgraded_result(result: dict[str, Any]) -> dict[str, Any]:
    """Version 1 of `result.json` does not say which episodes were cut."""
    return result | {"cut": None}


def upgraded_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Version 1 of `checkpoint.json` is from before a run could keep its buffer on disk."""
    return manifest | {"buffer_on_disk": False}
