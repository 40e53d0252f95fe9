"""Checks of the arguments that several factories share."""

from collections.abc import Collection, Iterable
from numbers import Integral


def check_count(name: str, value: object, minimum: int = 1) -> int:
    """Return `value` as an int, if it is a whole number of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}.")
    return int(value)


def check_probability(name: str, value: float) -> float:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be between 0 and 1, not {value}.")
    return float(value)


def check_names(owner: str, given: Iterable[str], allowed: Collection[str]) -> None:
    """Refuse the names among `given` that `owner` does not take."""
    unknown = [name for name in given if name not in allowed]
    if unknown:
        raise ValueError(
            f"{owner} does not take {', '.join(map(repr, unknown))}. It takes: {', '.join(sorted(allowed))}."
        )
