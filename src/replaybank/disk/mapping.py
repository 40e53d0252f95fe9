"""Mapping a file without keeping it open.

Python's `mmap` holds a descriptor for each mapping, and a process often has only 1,024. A bank has more
files.
"""

import ctypes
import mmap
import os
import weakref
from functools import cache

import numpy as np

from replaybank._files import Descriptor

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
            "data": (address, True),
            "shape": (size,),
            "typestr": "|u1",
            "version": 3,
        }
        weakref.finalize(self, _libc().munmap, address, size).atexit = False


def map_file(path: str | os.PathLike[str]) -> tuple[np.ndarray, os.stat_result]:
    """A file's bytes, read-only, and its status. They stay readable if it is deleted."""
    with Descriptor() as file:
        status = os.fstat(file.open(path, os.O_RDONLY))
        if os.name != "posix" or not status.st_size:  # Windows cannot delete a file that is mapped
            return np.fromfile(path, np.uint8), status
        address = _libc().mmap(None, status.st_size, mmap.PROT_READ, mmap.MAP_SHARED, file.number, 0)
        if address == _FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), os.fspath(path))
        return np.asarray(_Mapping(address, status.st_size)), status
