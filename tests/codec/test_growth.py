"""Arrays that grow in place."""

import os

import numpy as np
import psutil

from replaybank.codec.log import extended


def test_an_array_keeps_its_values_and_is_seldom_copied():
    array, copies = np.zeros((1, 16), np.uint8), 0
    for length in range(1000, 100_000, 1000):
        old, array = array, extended(array, length)
        assert np.array_equal(array[: len(old)], old) and not array[len(old) :].any()
        copies += not np.shares_memory(old, array)
        array[len(old) :] = length // 1000
    assert array.shape == (99_000, 16) and copies < 12


def test_the_room_to_grow_takes_no_memory():
    ones, process = np.ones(32 << 20, np.uint8), psutil.Process()
    before = process.memory_info().rss
    array = extended(ones, len(ones) + 1)
    assert process.memory_info().rss - before < 1.1 * array.nbytes


def test_a_forked_child_writes_to_its_own_copy():
    array = extended(np.ones(1, np.uint8), 1 << 20)
    if (child := os.fork()) == 0:
        array[:] = 7
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0 and array.sum() == 1
