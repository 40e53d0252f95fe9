"""Reads SB3's model.zip as data. SB3's own loader runs the pickles in it."""

import base64
import io
import json
import os
import pickle
import zipfile
import zlib
from collections.abc import Collection
from typing import Any

import torch as th

from replaybank.runs.checkpoints import pickled_data

_PICKLE = ":serialized:"
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    pickle.UnpicklingError,
    ValueError,
    KeyError,
    RuntimeError,
    EOFError,
)


def not_a_model(path: str | os.PathLike[str]) -> ValueError:
    return ValueError(f"{path} is not a model that SB3 saved, or it is damaged or cut off.")


def _tensors(data: bytes, device: th.device | str) -> Any:
    """Before PyTorch 2.6, `weights_only` still runs the code in a tar file or a TorchScript archive."""
    names = zipfile.ZipFile(io.BytesIO(data)).namelist()
    if not data.startswith(b"PK\x03\x04") or any(name.lower().endswith("constants.pkl") for name in names):
        raise ValueError("It holds more than tensors.")
    return th.load(io.BytesIO(data), map_location=device, weights_only=True)


class ModelFile:
    """`parts` has each state dict by its name, such as `policy`, and `variables` the single tensors."""

    def __init__(self, path: str | os.PathLike[str], device: th.device | str = "cpu") -> None:
        self.path = os.fspath(path)
        with open(path, "rb") as file:
            try:
                with zipfile.ZipFile(file) as archive:
                    self._attributes = json.loads(archive.read("data"))
                    self.parts = {
                        name.removesuffix(".pth"): _tensors(archive.read(name), device)
                        for name in archive.namelist()
                        if name.endswith(".pth")
                    }
            except _DAMAGE as error:
                raise not_a_model(path) from error
        self.variables = self.parts.pop("pytorch_variables", None) or {}
        if not isinstance(self._attributes, dict) or not isinstance(self.parts.get("policy"), dict):
            raise not_a_model(path)

    @property
    def names(self) -> Collection[str]:
        """Those of the model's attributes."""
        return self._attributes.keys()

    def has(self, name: str) -> bool:
        """Whether the model has this attribute, with a value other than None."""
        return self._attributes.get(name) is not None

    def attribute(self, name: str, default: Any = None) -> Any:
        """One of the model's attributes. A class is given as the text `MODULE:NAME`."""
        value = self._attributes.get(name, default)
        if not (isinstance(value, dict) and _PICKLE in value):
            return value
        try:
            return pickled_data.read(base64.b64decode(value[_PICKLE]))
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"{self.path} holds code, and not only data, in its {name} ({error})."
            ) from error
