"""Checks of the arguments that several factories share."""

from collections.abc import Collection, Iterable


def check_names(owner: str, given: Iterable[str], allowed: Collection[str]) -> None:
    """Refuse the names among `given` that `owner` does not take."""
    unknown = [name for name in given if name not in allowed]
    if unknown:
        raise ValueError(
            f"{owner} does not take {', '.join(map(repr, unknown))}. It takes: {', '.join(sorted(allowed))}."
        )
