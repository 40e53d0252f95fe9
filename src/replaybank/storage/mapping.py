"""Mapping a file without keeping it open.

Python's `mmap` holds a descriptor for each mapping, and a process often has only 1,024. A bank has more
files.
"""

import ctypes
import mmap
import os
import weakref
from functools import cache
from pathlib import Path

import numpy as np

_FAILED = ctypes.c_void_p(-1).value


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return libc


class _Mapping:
    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {
            "data": (address, False),
            "shape": (size,),
            "typestr": "|u1",
            "version": 3,
        }
        weakref.finalize(self, _libc().munmap, address, size).atexit = False


def map_file(path: Path) -> np.ndarray:
    """A file's bytes. They stay readable if it is deleted, and writing to them does not change it."""
    if os.name != "posix":  # Windows cannot delete a file that is mapped
        return np.fromfile(path, np.uint8)
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if not (size := os.fstat(descriptor).st_size):
            return np.zeros(0, np.uint8)
        address = _libc().mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE, descriptor, 0)
    finally:
        os.close(descriptor)
    if address == _FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
    return np.asarray(_Mapping(address, size))
