"""Checks a mapping of plain values against the names and type annotations of a constructor."""

import inspect
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import numpy as np

from replaybank.runs.config.settings import shown, suggestion
from replaybank.runs.config.values import meant_as

Limit = tuple[Callable[[float], bool], str]
_FRACTION: Limit = (lambda x: 0 <= x <= 1, "from 0 to 1")
_POSITIVE: Limit = (lambda x: x > 0, "above 0")
_NOT_NEGATIVE: Limit = (lambda x: x >= 0, "0 or more")
_SIZE: Limit = (lambda x: 1 <= x <= 1 << 20, "from 1 to 1,048,576")
_EVERY: Limit = (lambda x: x >= 1 or x == -1, "1 or more, or -1")
# SB3 checks few of these, and trains on with a NaN loss, or never ends.
_LIMITS = {
    name: limit
    for limit, names in [
        (_FRACTION, "gamma tau gae_lambda exploration_initial_eps exploration_final_eps alpha beta"),
        (_POSITIVE, "learning_rate clip_range clip_range_vf max_grad_norm target_kl exploration_fraction"),
        (_POSITIVE, "target_update_interval clip_obs clip_reward epsilon"),
        (_NOT_NEGATIVE, "learning_starts ent_coef vf_coef target_policy_noise target_noise_clip noise_std"),
        (_SIZE, "batch_size n_steps n_epochs train_freq policy_delay stats_window_size"),
        (_SIZE, "net_arch n_critics n_quantiles features_dim cnn_output_dim"),
        (_EVERY, "gradient_steps sde_sample_freq"),
    ]
    for name in names.split()
}
_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", NoneType: "null"}
_WORDS |= {list: "a list", tuple: "a list", Sequence: "a list", dict: "a mapping", Mapping: "a mapping"}
_WORDS |= {type: "the name of a class", Callable: "a schedule such as lin_3e-4"}  # type: ignore[dict-item]


class _WrongTypeError(Exception):
    pass


def parameters(function: Callable[..., Any], skip: Sequence[str] = ()) -> dict[str, Any]:
    """The annotation of each argument. The name `**` stands for any others that the function takes."""
    return {
        "**" if each.kind is each.VAR_KEYWORD else name: Any
        if each.annotation is each.empty
        else each.annotation
        for name, each in inspect.signature(function).parameters.items()
        if name not in skip and not name.startswith("_") and each.kind is not each.VAR_POSITIONAL
    }


def as_annotated(function: Callable[..., Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, with lists and texts made into the tuples, arrays, numbers and booleans that `function` wants.

    An argument with no annotation is taken to want a boolean or a number if its default is one.
    """
    known: dict[str, inspect.Parameter] = {}
    for each in getattr(function, "__mro__", [function]):
        try:
            own = inspect.signature(each).parameters
        except (ValueError, TypeError):  # Compiled code may have no signature.
            break
        known = dict(own) | known
        if all(one.kind is not one.VAR_KEYWORD for one in own.values()):  # **kwargs go to the parent.
            break
    return {name: _converted(x, known[name]) if name in known else x for name, x in given.items()}


def _outer_types(annotation: Any) -> set[str]:
    """It is read as text, since a postponed annotation may name things that its module never imports."""
    text, count = str(annotation).lower(), 1
    text = re.sub(r"\b(?:optional|union)\[", "", text)
    while count:
        text, count = re.subn(r"\[[^\[\]]*\]", "", text)
    return set(re.findall(r"\w+", text))


def _converted(value: Any, parameter: inspect.Parameter) -> Any:
    annotated = parameter.annotation is not parameter.empty
    if isinstance(value, str):
        types = _outer_types(parameter.annotation if annotated else type(parameter.default))
        if types & {"any", "literal"}:
            return value
        kinds = [kind for kind in (str, bool, int, float) if kind.__name__ in types]
        meant = meant_as(kinds, value)
        if (
            annotated and types - {"class", "typing", "none"} == {"bool"} and isinstance(meant, str)
        ):  # Any text would count as true.
            raise ValueError(f"{parameter.name} must be true or false, not {shown(value)}.")
        return meant
    types = _outer_types(parameter.annotation)
    if not isinstance(value, list) or types & {"list", "sequence", "iterable", "collection", "any"}:
        return value
    if "tuple" in types:
        return tuple(value)
    return np.array(value) if "ndarray" in types else value


def _options(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _number(name: str, value: Any, kind: type) -> Any:
    if type(value) not in (int, float) or not abs(value) <= sys.float_info.max or (kind is int and value % 1):
        raise _WrongTypeError
    holds, words = _LIMITS.get(name.rpartition(".")[2], (None, ""))
    if holds and not holds(value):
        raise ValueError(f"{name} must be {words}, not {value}.")
    return int(value) if kind is int else value


def _schedule(name: str, value: Any) -> dict[str, float]:
    if isinstance(value, str) and value.startswith("lin_"):
        with suppress(ValueError):
            value = {"linear": float(value.removeprefix("lin_"))}
    if not (isinstance(value, dict) and list(value) == ["linear"]):
        raise _WrongTypeError
    return {"linear": _number(name, value["linear"], float)}


def _as(name: str, value: Any, annotation: Any) -> Any:
    kind, parts = get_origin(annotation) or annotation, get_args(annotation)
    if kind in (int, float):
        return _number(name, value, kind)
    if kind is Callable:
        return _schedule(name, value)
    if kind in (list, Sequence) and isinstance(value, list):
        return [_checked(name, each, parts[0] if parts else Any) for each in value]
    if kind is tuple and isinstance(value, list):
        if not parts or parts[-1] is ...:
            return value
        if len(parts) == len(value):
            return [_checked(name, each, part) for each, part in zip(value, parts, strict=True)]
    if kind in (dict, Mapping) and isinstance(value, dict):
        return {key: _checked(name, each, parts[1] if parts else Any) for key, each in value.items()}
    if kind is Literal:
        fits = value in parts
    elif kind in _WORDS:
        fits = type(value) is (str if kind is type else kind)
    else:  # Of the other classes, only those that the constructor makes from text are of use here.
        fits = kind is Any or isinstance(kind, str) or isinstance(value, str)
    if not fits:
        raise _WrongTypeError
    return value


def _checked(name: str, value: Any, annotation: Any) -> Any:
    # Numbers come before text, since SB3 reads the text of `ent_coef` as a number too.
    meant = meant_as([option for option in _options(annotation) if option is not str], value)
    for option in _options(annotation):
        with suppress(_WrongTypeError):
            return _as(name, meant, option)
    words = [
        " or ".join(map(str, get_args(each)))
        if get_origin(each) is Literal
        else _WORDS.get(get_origin(each) or each, "text")
        for each in _options(annotation)
    ]
    raise ValueError(f"{name} must be {' or '.join(dict.fromkeys(words))}, not {shown(value)}.")


def check(given: Mapping[str, Any], known: dict[str, Any], owner: str, prefix: str = "") -> dict[str, Any]:
    """`given`, with `1e5` made whole and `lin_x` made `{"linear": x}` where the annotations ask for that."""
    for name in given:
        if name not in known and "**" not in known:
            raise ValueError(f"{owner} has no argument {prefix}{name}. {suggestion(name, known)}")
    return {name: _checked(prefix + name, value, known.get(name, Any)) for name, value in given.items()}
