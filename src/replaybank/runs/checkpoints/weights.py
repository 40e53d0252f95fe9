"""A model's weights and optimizers in a checkpoint: PyTorch's for SB3, and Flax's for SBX.

`read` checks a checkpoint without touching the model, and returns the function that loads it.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import recursive_getattr

from replaybank.runs.checkpoints import store
from replaybank.runs.checkpoints.model_file import ModelFile


def _is_sbx(model: BaseAlgorithm) -> bool:
    return any(cls.__module__.startswith("sbx.") for cls in type(model).__mro__)


def write(model: BaseAlgorithm, folder: Path) -> None:
    model.save(folder / store.MODEL)
    if _is_sbx(model):  # Its model.zip holds the weights only in a pickle, which would run code when opened.
        from flax.serialization import to_bytes

        (folder / store.FLAX).write_bytes(to_bytes(_flax_state(model)))


def read(model: BaseAlgorithm, folder: Path) -> Callable[[], None]:
    if _is_sbx(model) == (folder / store.FLAX).exists():
        return _read_flax(model, folder) if _is_sbx(model) else _read_torch(model, folder)
    if not _is_sbx(model):
        raise ValueError(f"The checkpoint {folder} is of an SBX model, and this model is SB3's.")
    raise ValueError(
        f"The checkpoint {folder} has no {store.FLAX}, so it is of an SB3 model or from an older replaybank. "
        f"Open its {store.MODEL} with the algorithm's own load()."
    )


def _expect_shapes(folder: Path, saved: dict[str, Any], built: dict[str, Any]) -> None:
    for name in saved | built:
        shapes = (tuple(np.shape(each[name])) if name in each else None for each in (saved, built))
        store.expect_same(folder, f"the shape of {name}", *shapes)


def _read_torch(model: BaseAlgorithm, folder: Path) -> Callable[[], None]:
    file = ModelFile(folder / store.MODEL, model.device)
    saved = file.parts
    built: dict[str, Any] = model.get_parameters()
    learned = ("learned" if "ent_coef_optimizer" in each else "fixed" for each in (saved, built))
    store.expect_same(folder, "ent_coef", *learned)
    store.expect_same(folder, "the list of its parts", sorted(saved), sorted(built))
    _expect_shapes(folder, saved["policy"], built["policy"])
    for name in built:
        if isinstance(recursive_getattr(model, name), th.optim.Optimizer):
            _keep_optimizer_options(folder, saved[name]["param_groups"], built[name]["param_groups"])

    own_variables = model._get_torch_save_params()[1]

    def load() -> None:
        model.set_parameters(saved, device=model.device)
        for name in own_variables:
            variable = file.variables.get(name)
            if variable is not None and name != "ent_coef_tensor":  # That one is SAC's fixed `ent_coef`.
                recursive_getattr(model, name).data = variable.data  # in place: an optimizer refers to it

    return load


def _keep_optimizer_options(folder: Path, saved: list[dict[str, Any]], built: list[dict[str, Any]]) -> None:
    """PyTorch would replace the script's `optimizer_kwargs` with the saved ones."""
    store.expect_same(folder, "the number of optimizer groups", len(saved), len(built))
    for old, new in zip(saved, built, strict=True):
        if old.keys() - new.keys() and new.keys() - old.keys():  # A new PyTorch may only add options.
            only = sorted(old.keys() - new.keys()), sorted(new.keys() - old.keys())
            store.expect_same(folder, "optimizer_class", *(f"one that takes {names}" for names in only))
        for name in ("amsgrad", "centered", "momentum"):  # These need state that the others do not keep.
            if bool(old.get(name)) != bool(new.get(name)):
                store.expect_same(folder, f"the optimizer's {name}", old.get(name), new.get(name))
        old.update({name: value for name, value in new.items() if name not in ("params", "lr")})


def _flax_state(model: BaseAlgorithm) -> dict[str, dict[str, Any]]:
    """The networks, their optimizers and the random keys, by owner and attribute."""
    import jax
    from flax.training.train_state import TrainState

    return {
        owner: {
            name: value for name, value in vars(each).items() if isinstance(value, TrainState | jax.Array)
        }
        for owner, each in (("model", model), ("policy", model.policy))
    }


def _read_flax(model: BaseAlgorithm, folder: Path) -> Callable[[], None]:
    import jax
    from flax import serialization
    from flax.traverse_util import flatten_dict

    built = _flax_state(model)
    try:
        saved = serialization.msgpack_restore((folder / store.FLAX).read_bytes())
        arrays = flatten_dict(saved, sep=".")
    except (ValueError, TypeError, AssertionError) as error:
        raise ValueError(f"{folder / store.FLAX} is damaged or cut off.") from error
    _expect_shapes(folder, arrays, flatten_dict(serialization.to_state_dict(built), sep="."))
    restored = jax.device_put(serialization.from_state_dict(built, saved))

    def load() -> None:
        vars(model).update(restored["model"])
        vars(model.policy).update(restored["policy"])

    return load
