"""Has pydantic check plain values against a constructor's annotations, and puts its errors into words."""

import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import GenericAlias, NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Strict, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails, PydanticCustomError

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
_STRICT = ConfigDict(strict=True, allow_inf_nan=False)  # Otherwise `true` would pass for 1.
# What each of pydantic's types of error asks for. Our own errors have that as their message.
_WANTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "finite_number": "a number",
    "bool_type": "true or false",
    "string_type": "text",
    "none_required": "null",
    "list_type": "a list",
    "tuple_type": "a list",
    "dict_type": "a mapping",
}


def _within(limit: Limit | None, number: float) -> float:
    if limit is not None and not limit[0](number):
        raise PydanticCustomError("limit", "{words}", {"words": limit[1]})
    if abs(number) > sys.float_info.max:  # SB3 mixes whole numbers with floats.
        raise PydanticCustomError("limit", "smaller")
    return number


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _schedule(value: Any) -> Any:
    if isinstance(value, str) and value.startswith("lin_"):
        with suppress(ValueError):
            return {"linear": float(value.removeprefix("lin_"))}
    if not (isinstance(value, dict) and list(value) == ["linear"]):
        raise PydanticCustomError("schedule", "a schedule such as lin_3e-4")
    return value


def _class_name(value: Any) -> str:
    if not isinstance(value, str):
        raise PydanticCustomError("class_name", "the name of a class")
    return value


def _written_type(annotation: Any, limit: Limit | None) -> Any:
    """The type of what a file or a flag may hold for an argument with this annotation."""
    options = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    # Numbers come before text, since SB3 reads the text of `ent_coef` as a number too.
    spelled = BeforeValidator(partial(meant_as, [option for option in options if option is not str]))
    return Annotated[Union[tuple(_written_option(option, limit) for option in options)], spelled]  # noqa: UP007


def _written_option(annotation: Any, limit: Limit | None) -> Any:
    kind = get_origin(annotation) or annotation
    if kind is Literal or kind in (Any, bool, str, NoneType):
        return annotation
    if kind is int:
        return Annotated[int, BeforeValidator(_whole), AfterValidator(partial(_within, limit))]
    if kind is float:
        return Annotated[float, AfterValidator(partial(_within, limit))]
    if kind is Callable:
        return Annotated[_written_option(dict[str, float], limit), BeforeValidator(_schedule)]
    if kind is type:
        return Annotated[str, BeforeValidator(_class_name)]
    if kind in (list, Sequence, tuple, dict, Mapping):
        parts = [_written_type(part, limit) for part in get_args(annotation) if part is not ...]
        if kind is tuple and parts and ... not in get_args(annotation):
            return Annotated[GenericAlias(tuple, tuple(parts)), Strict(False), AfterValidator(list)]
        item = parts[-1] if parts else Any
        return GenericAlias(dict, (str, item)) if kind in (dict, Mapping) else GenericAlias(list, item)
    # A postponed annotation says nothing. Other classes are of use only if they are made from text.
    return Any if isinstance(kind, str) else str


def _wanted(error: ErrorDetails) -> str:
    if error["type"] == "literal_error":
        return error["ctx"]["expected"]
    if error["type"] in ("missing", "too_long"):
        return "a longer list" if error["type"] == "missing" else "a shorter list"
    return _WANTED.get(error["type"], error["msg"])


def _explained(name: str, value: Any, errors: list[ErrorDetails]) -> str:
    """A union has an error for each of its types. One about a limit, or an item, says the most."""
    culprit = next((error["input"] for error in errors if error["input"] is not value), value)
    errors = [error for error in errors if error["type"] == "limit"][:1] or [
        error for error in errors if error["input"] is culprit
    ]
    wanted = " or ".join(dict.fromkeys(map(_wanted, errors)))
    return f"{name} must be {wanted}, not {shown(errors[0]['input'])}."


def _checked(name: str, value: Any, annotation: Any) -> Any:
    written = _written_type(annotation, _LIMITS.get(name.rpartition(".")[2]))
    try:
        return TypeAdapter(written, config=_STRICT).validate_python(value)
    except ValidationError as error:
        raise ValueError(_explained(name, value, error.errors())) from None


def refuse_unknown(given: Collection[str], known: Collection[str], owner: str, prefix: str = "") -> None:
    for name in given:
        if name not in known and "**" not in known:
            raise ValueError(f"{owner} has no argument {prefix}{name}. {suggestion(name, known)}")


def check(given: Mapping[str, Any], known: dict[str, Any], owner: str, prefix: str = "") -> dict[str, Any]:
    """`given`, with `1e5` made whole and `lin_x` made `{"linear": x}` where the annotations ask for that."""
    refuse_unknown(given, known, owner, prefix)
    return {name: _checked(prefix + name, value, known.get(name, Any)) for name, value in given.items()}
