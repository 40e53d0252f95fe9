"""`libcuda.so.1`: the calls that the library makes, each with the checks that NVIDIA documents for it."""

import ctypes
import threading
from ctypes import POINTER, c_char_p, c_int, c_uint, c_void_p
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from cuda.bindings.driver import CUdevice_attribute, CUfunction_attribute, CUresult

from tests.device import on_cpu
from tests.device.stand_in import cubin
from tests.device.stand_in.hardware import Card

_MOST_THREADS = 1024
_MOST_BLOCKS = (1 << 31) - 1
_DEFAULT_SHARED_BYTES = 48 << 10
_MODULE_BYTES = 1 << 20
_SIGNATURES = {}


class Refused(Exception):
    """A call ends with this status."""

    def __init__(self, name):
        self.status = getattr(CUresult, f"CUDA_ERROR_{name}")


def _require(condition, otherwise):
    if not condition:
        raise Refused(otherwise)


def _exported(*types):
    """Make a method of `Driver` the function of that name, with these types of arguments."""

    def note(method):
        _SIGNATURES[method.__name__] = ctypes.CFUNCTYPE(c_int, *types)
        return method

    return note


@dataclass
class Context:
    card: Card


@dataclass
class Module:
    context: Context
    kernels: dict


@dataclass
class Function:
    context: Context
    name: str
    kernel: cubin.Kernel
    most_shared_bytes: int


class _Thread(threading.local):
    def __init__(self):
        self.contexts = []  # handles; the last is current


class Driver:
    """The driver of a machine with two cards. Calls to the library go to the newest one."""

    newest = None

    def __init__(self):
        self.cards = [Card(0), Card(1)]
        self.release = 13  # the newest CUDA that it runs
        self.waits = 0  # the times that the host has waited for a card
        self.thread = _Thread()
        self.bugs = []  # errors in the stand-in itself, which cannot cross the bindings
        self._is_initialized = False
        self._objects = {}
        self._primary = {}
        Driver.newest = self

    def _handle(self, thing):
        self._objects[id(thing)] = thing
        return id(thing)

    def _object(self, handle, kind, otherwise="INVALID_HANDLE"):
        _require(isinstance(self._objects.get(handle), kind), otherwise)
        return self._objects[handle]

    def _card(self, ordinal):
        _require(self._is_initialized, "NOT_INITIALIZED")
        _require(0 <= ordinal < len(self.cards), "INVALID_DEVICE")
        return self.cards[ordinal]

    def _current(self):
        _require(self.thread.contexts, "INVALID_CONTEXT")
        return self._objects[self.thread.contexts[-1]]

    @_exported(c_uint)
    def cuInit(self, flags):
        _require(flags == 0, "INVALID_VALUE")
        _require(self.cards, "NO_DEVICE")
        self._is_initialized = True

    @_exported(POINTER(c_int), c_int)
    def cuDeviceGet(self, device, ordinal):
        device[0] = self._card(ordinal).ordinal

    @_exported(POINTER(c_int), c_int, c_int)
    def cuDeviceGetAttribute(self, value, attribute, device):
        card = self._card(device)
        value[0] = {
            "COMPUTE_CAPABILITY_MAJOR": card.capability[0],
            "COMPUTE_CAPABILITY_MINOR": card.capability[1],
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": card.shared_bytes,
        }[CUdevice_attribute(attribute).name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    @_exported(POINTER(c_void_p), c_int)
    def cuDevicePrimaryCtxRetain(self, context, device):
        if device not in self._primary:
            self._primary[device] = self._handle(Context(self._card(device)))
        context[0] = self._primary[device]

    @_exported(POINTER(c_void_p))
    def cuCtxGetCurrent(self, context):
        context[0] = self.thread.contexts[-1] if self.thread.contexts else None

    @_exported(c_void_p)
    def cuCtxSetCurrent(self, context):
        """It replaces the top of the stack, and null pops it."""
        if context is not None:
            self._object(context, Context, "INVALID_CONTEXT")
        self.thread.contexts[-1:] = [] if context is None else [context]

    @_exported(POINTER(c_void_p), c_void_p)
    def cuModuleLoadData(self, module, image):
        context = self._current()
        card = context.card
        found = cubin.read(image)
        _require(found and found.release <= self.release, "INVALID_IMAGE")
        is_for_card = found.capability[0] == card.capability[0] and found.capability <= card.capability
        _require(is_for_card, "NO_BINARY_FOR_GPU")
        _require(card.used_bytes + _MODULE_BYTES <= card.memory_bytes, "OUT_OF_MEMORY")
        module[0] = self._handle(Module(context, found.kernels))

    @_exported(POINTER(c_void_p), c_void_p, c_char_p)
    def cuModuleGetFunction(self, function, module, name):
        module = self._object(module, Module)
        _require(module.context is self._current(), "INVALID_HANDLE")
        kernel = module.kernels.get(name.decode())
        _require(kernel, "NOT_FOUND")
        most_shared_bytes = _DEFAULT_SHARED_BYTES - kernel.static_shared_bytes
        function[0] = self._handle(Function(module.context, name.decode(), kernel, most_shared_bytes))

    @_exported(c_void_p, c_int, c_int)
    def cuFuncSetAttribute(self, function, attribute, value):
        assert attribute == CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        function = self._object(function, Function)
        room = function.context.card.shared_bytes - function.kernel.static_shared_bytes
        _require(0 <= value <= room, "INVALID_VALUE")
        function.most_shared_bytes = value

    @_exported(c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), c_void_p)
    def cuLaunchKernel(self, function, blocks, *others):
        grid_y, grid_z, threads, block_y, block_z, shared_bytes, stream, parameters, extra = others
        assert (grid_y, grid_z, block_y, block_z, extra) == (1, 1, 1, 1, None)
        assert threads % 32 == 0, "`scan` needs whole warps"
        context = self._current()
        function = self._object(function, Function)
        stream = context.card.streams.get(stream or 0)
        _require(function.context is context and stream, "INVALID_HANDLE")
        _require(0 < blocks <= _MOST_BLOCKS and 0 < threads <= _MOST_THREADS, "INVALID_VALUE")
        _require(shared_bytes <= function.most_shared_bytes, "INVALID_VALUE")
        arguments = [
            int.from_bytes(ctypes.string_at(parameters[position], size), "little")
            for position, size in enumerate(function.kernel.parameter_sizes)
        ]
        stream.enqueue(partial(context.card.run_kernel, function.name, blocks, shared_bytes, arguments))


def _call(name, *arguments):
    try:
        getattr(Driver.newest, name)(*arguments)
    except Refused as refusal:
        return int(refusal.status)
    except Exception as bug:
        Driver.newest.bugs.append(bug)
        return int(CUresult.CUDA_ERROR_UNKNOWN)
    return int(CUresult.CUDA_SUCCESS)


_FUNCTIONS = {name.encode(): signature(partial(_call, name)) for name, signature in _SIGNATURES.items()}


@ctypes.CFUNCTYPE(c_void_p, c_char_p)
def _find_function(name):
    return ctypes.cast(_FUNCTIONS.get(name), c_void_p).value


@cache
def load():
    """Load it before the bindings' first call. Gives False if a real driver has taken the name already."""
    source = Path(__file__).with_name("libcuda.cpp").read_text()
    library = ctypes.CDLL(str(on_cpu.built(source, "-Wl,-soname,libcuda.so.1")))
    c_void_p.in_dll(library, "find_function").value = ctypes.cast(_find_function, c_void_p).value
    return ctypes.CDLL("libcuda.so.1")._handle == library._handle
