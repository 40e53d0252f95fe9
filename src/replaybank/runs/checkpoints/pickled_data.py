"""Reads the data out of a pickle that SB3 wrote, and imports and calls nothing that the pickle names.

Every name is given a stand-in that only notes its arguments. Arrays, spaces and running statistics are then
made from those notes. A class becomes the text `MODULE:NAME`.
"""

import io
import pickle
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize

_DATA_CLASSES = {
    f"{cls.__module__}:{cls.__name__}": cls
    for cls in (
        RunningMeanStd,
        VecNormalize,
        spaces.Box,
        spaces.Dict,
        spaces.Discrete,
        spaces.MultiBinary,
        spaces.MultiDiscrete,
    )
}


class _Call:
    """What the pickle would have built by calling `name`."""

    name: str
    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any) -> "_Call":
        call = super().__new__(cls)
        call.arguments = arguments
        return call

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        if (module, name) == ("collections", "OrderedDict"):
            return dict
        return type("Call", (_Call,), {"name": f"{module}:{name}"})


def _dtype(call: _Call) -> np.dtype:
    dtype = np.dtype(call.state[1] + call.arguments[0])
    if dtype.kind not in "biuf":
        raise ValueError(f"an array of {dtype}")
    return dtype


def _array(data: Any, dtype: _Call, shape: Any, order: Any, axes: Any = None) -> np.ndarray:
    flat = np.frombuffer(data, _dtype(dtype)).copy()
    return flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes)


def _built(call: _Call) -> Any:
    if cls := _DATA_CLASSES.get(call.name):
        built = object.__new__(cls)
        for name, value in call.state.items():
            vars(built)[name] = None if name == "_np_random" else _data(value)
        return built
    module, _, function = call.name.partition(":")
    match module.partition(".")[0], function:  # NumPy 2 has moved these to other modules.
        case "numpy", "dtype":
            return _dtype(call)
        case "numpy", "scalar":
            dtype, data = call.arguments
            return _array(data, dtype, (), "C")[()]
        case "numpy", "_frombuffer":
            return _array(*call.arguments)
        case "numpy", "_reconstruct":
            _, shape, dtype, is_fortran, data = call.state
            return _array(data, dtype, shape, "F" if is_fortran else "C")
    raise ValueError(f"a call of {call.name}")


def _data(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _data(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_data, value))
    if isinstance(value, type) and issubclass(value, _Call):
        return value.name
    return _built(value) if isinstance(value, _Call) else value


def read(pickled: bytes) -> Any:
    """A pickle that holds anything else raises `ValueError`."""
    try:
        return _data(_Reader(io.BytesIO(pickled)).load())
    except Exception as error:  # A malformed pickle may raise any.
        raise ValueError(str(error)) from error
