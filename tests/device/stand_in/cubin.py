"""What a driver reads from a cubin, which is an ELF file: whom it is for, and what each kernel takes."""

import ctypes
import re
import struct
from typing import NamedTuple

_NO_BITS = 8  # a section that has a size, but no bytes in the file
_SIZED, _PARAMETER = 4, 0x17  # a format of the attributes in `.nv.info`, and one of those attributes


class Kernel(NamedTuple):
    parameter_sizes: list[int]
    static_shared_bytes: int


class Cubin(NamedTuple):
    capability: tuple[int, int]
    release: int  # of the CUDA that made it
    kernels: dict[str, Kernel]


def _unpack(layout, address):
    return struct.unpack(layout, ctypes.string_at(address, struct.calcsize(layout)))


def _sections(image):
    """The bytes of each, by name."""
    (table_at,) = _unpack("<Q", image + 0x28)
    entry_size, count, names_number = _unpack("<3H", image + 0x3A)
    entries = [_unpack("<II16xQQ", image + table_at + number * entry_size) for number in range(count)]
    names = image + entries[names_number][2]
    sections = {}
    for name_at, kind, at, size in entries:
        name = ctypes.string_at(names + name_at).decode()
        sections[name] = bytes(size) if kind == _NO_BITS else ctypes.string_at(image + at, size)
    return sections


def _parameter_sizes(attributes):
    sizes = {}
    at = 0
    while at < len(attributes):
        form, attribute, length = struct.unpack_from("<BBH", attributes, at)
        if attribute == _PARAMETER:
            position, details = struct.unpack_from("<4xH2xI", attributes, at + 4)
            sizes[position] = details >> 18
        at += 4 + (length if form == _SIZED else 0)
    return [sizes[position] for position in range(len(sizes))]


def read(image):
    """The cubin at this address, or None if there is none."""
    if ctypes.string_at(image, 4) != b"\x7fELF":
        return None
    sections = _sections(image)
    (abi_version,) = _unpack("B", image + 8)
    (flags,) = _unpack("<I", image + 0x30)
    architecture = (flags >> 8 if abi_version >= 8 else flags) & 0xFF
    # Before CUDA 13, a cubin for these cards has no note of the tool that made it.
    note = re.search(rb"release (\d+)", sections.get(".note.nv.tkinfo", b""))
    names = [name.removeprefix(".text.") for name in sections if name.startswith(".text.")]
    kernels = {
        name: Kernel(_parameter_sizes(sections[f".nv.info.{name}"]), len(sections[f".nv.shared.{name}"]))
        for name in names
    }
    return Cubin(divmod(architecture, 10), int(note[1]) if note else 12, kernels)
