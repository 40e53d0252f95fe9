"""Giving a field to a ring that exists."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from replaybank.bank.arguments import checked_fields
from replaybank.bank.reading.constant import Constant
from replaybank.bank.ring import Ring
from replaybank.disk.field_files import FieldFile
from replaybank.schema import values
from replaybank.schema.tree import Leaf, Tree
from replaybank.storage.columns import Column
from replaybank.storage.interrupts import run_to_completion


def _fill_value(leaf: Leaf, fill: Any) -> np.ndarray:
    """With a first axis of 1."""
    array = values.numeric("fill" + leaf.label, fill)
    return leaf.check("fill", array if array.ndim else np.broadcast_to(array, leaf.shape), ())


def _fill_values(tree: Tree, fill: Any) -> list[np.ndarray]:
    parts = tree.split("fill", fill) if isinstance(fill, dict | tuple) else [fill] * len(tree.leaves)
    return list(map(_fill_value, tree.leaves, parts))


def _filled(ring: Ring, tree: Tree, fills: list[np.ndarray]) -> list[Column]:
    columns = ring.new_columns(tree, ring.disk)
    for column, value in zip(columns, fills, strict=True):
        if isinstance(column, FieldFile) or any(value.tobytes()):  # In memory, unwritten rows are zeros.
            column.fill(Constant(value), ring.count)
    return columns


def add_field(ring: Ring, name: Any, space: Any, fill: Any) -> None:
    if type(name) is not str:
        raise ValueError(f"A field cannot be called {name!r}. Use a string.")
    _, _, trees = replace(ring.schema, fields=checked_fields({name: space})).trees()
    tree = trees[name]
    fills = _fill_values(tree, fill)
    with ring.writing, ring.lock:
        if name in ring.fields:
            raise ValueError(f"The bank already has a field {name!r}. Change its values with update.")
        with nullcontext() if ring.disk is None else ring.disk.new_files():
            columns = _filled(ring, tree, fills)
        run_to_completion(ring.take_field, name, tree, columns)
