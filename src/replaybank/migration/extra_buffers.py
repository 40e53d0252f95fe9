"""What programs written for sb3-extra-buffers call before they build a buffer."""

from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from replaybank.schema.compression import parse_method


def find_buffer_dtypes(
    obs_shape: int | tuple[int, ...], elem_dtype: DTypeLike = np.uint8, compression_method: str = "rle"
) -> dict[str, Any]:
    """Make a value for a buffer's `dtypes`, for programs written for sb3-extra-buffers.

    Our buffers need none: they always keep the observation space's dtype.

    :param obs_shape: the shape of an observation, or its number of elements
    :param elem_dtype: its dtype
    :param compression_method: only checked
    :returns: a dict with the keys `elem_type` and `runs_type`
    :raises ValueError: if `compression_method` is unknown

    Example::

        assert find_buffer_dtypes((4, 84, 84))["elem_type"] is np.uint8
    """
    parse_method(compression_method)
    length = prod(obs_shape) if isinstance(obs_shape, tuple | list) else obs_shape
    return {"elem_type": elem_dtype, "runs_type": np.min_scalar_type(length).type}
