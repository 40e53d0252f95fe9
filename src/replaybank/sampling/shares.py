"""Dividing batches among sources, so that their shares are exact over time."""

import numpy as np

_DIGITS = 9  # so that 0.3 of 10 rows is 3, and not a little less


def divide(
    exact: np.ndarray, owed: np.ndarray | None, rng: np.random.Generator
) -> tuple[list[int], np.ndarray]:
    """Round each source's `exact` number of rows up or down. Also gives the rows that each is then owed.

    Those that are owed the most are rounded up. The first batch, for which `owed` is None, is rounded at
    random, so that a mixture which is made anew for each batch has the right shares too.
    """
    whole, parts = np.divmod(exact.round(_DIGITS), 1)
    extra = np.zeros(len(exact))
    if owed is None:
        owed = np.zeros(len(exact))
        ends = parts.cumsum()
        ends[-1] = ends[-1].round()
        extra = np.diff(np.floor(np.minimum(ends, ends[-1]) + rng.random()), prepend=0)
    else:
        claims = np.where(parts > 0, owed + parts, -np.inf)
        extra[np.argsort(-claims, kind="stable")[: round(parts.sum())]] = 1
    return (whole + extra).astype(np.int64).tolist(), owed + parts - extra
