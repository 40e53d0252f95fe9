"""Random changes to a saved state, which is a tree of dicts and lists with arrays and JSON values."""

import copy

import numpy as np

EDGES = 0, 1, 2, 3, 65, 255, 0xFFFF, 1 << 16, 1 << 31, 1 << 40, 1 << 62, -1, -2, -(1 << 63)
ODD = *EDGES, 1 << 70, None, 0.5, float("nan"), True, False, "", "tiles", "rice", "raw", [], {}, [1 << 40]


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


def _pick(choices, rng):
    return choices[rng.integers(len(choices))]


def _changed_array(array, rng):
    kind = rng.integers(10)
    if kind == 0:
        return _pick([array[:-1], array[1:], array[::-1], array[None], array.astype(np.float16)], rng)
    result = array.copy()
    values = result.reshape(-1)
    at = rng.integers(len(values))
    if kind < 3:
        values[at] = np.int64(_pick(EDGES, rng)).astype(array.dtype)
    elif kind < 5:
        values[at] = (values[at] + np.int64(_pick([-1, 1], rng))).astype(array.dtype)
    elif kind == 5:
        values[at] = _pick(values, rng)
    else:
        values.view(np.uint8)[rng.integers(array.nbytes)] ^= 1 << int(rng.integers(8))
    return result


def _is_array(value):
    return isinstance(value, np.ndarray) and value.ndim > 0 and value.size > 0


def mutate(state, rng):
    """Change one value in place. Most often it is in an array, since those are what the core reads."""
    found = list(places(state))
    arrays = [(node, key) for node, key in found if _is_array(node[key])]
    node, key = _pick(arrays if arrays and rng.random() < 0.6 else found, rng)
    value = node[key]
    is_slight = rng.random() < 0.9
    if is_slight and _is_array(value):
        node[key] = _changed_array(value, rng)
    elif is_slight and type(value) is int:
        node[key] = _pick([value - 1, value + 1, 2 * value, value // 2, _pick(EDGES, rng)], rng)
    elif is_slight and type(value) is bool:
        node[key] = not value
    else:
        node[key] = copy.copy(_pick(ODD, rng))
