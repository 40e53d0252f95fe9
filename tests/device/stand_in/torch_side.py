"""torch for CUDA. A tensor on a card is a CPU tensor whose memory is the card's, and which says so."""

import ctypes
import weakref
from contextlib import contextmanager
from functools import partial
from math import prod

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.device.stand_in.hardware import Fault, Full

_CPU = torch.device("cpu")
# These read no values, so they do not make a stream run.
_ABOUT_THE_TENSOR = {
    "data_ptr", "untyped_storage", "set_", "shape", "size", "ndim", "dim", "numel", "__len__", "stride",
    "dtype", "nbytes", "itemsize", "layout", "requires_grad", "view", "detach", "__hash__",
}  # fmt: skip
_GIVE_VALUES_TO_THE_HOST = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal"}
_TAKE_INDICES = {"__getitem__", "__setitem__"}  # which may be on the host


def _borrowed(tensor):
    """The same memory, which this does not keep from being freed. Nor does work that is queued on a card."""
    storage = tensor.untyped_storage()
    memory = (ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr())
    storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    return torch.empty(0, dtype=tensor.dtype).set_(
        storage, tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def _copy_now(target, source):
    with torch._C.DisableTorchFunction(), torch.inference_mode():
        target.copy_(source)


def _refuse_changes(pinned, as_queued):
    with torch._C.DisableTorchFunction():
        if pinned.numpy().tobytes() != as_queued.numpy().tobytes():
            raise Fault("a pinned buffer was written again before its copy had run")


class Stream(torch.Stream):
    """`torch.cuda.Stream`. torch checks an argument's class before it asks a mode."""

    def __new__(cls, queue):
        return super().__new__(cls, device="cpu")

    def __init__(self, queue):
        self.queue = queue
        self.cuda_stream = queue.handle

    def __eq__(self, other):
        return isinstance(other, Stream) and self.queue is other.queue

    def wait_stream(self, other):
        self.queue.wait_for(other.queue)


class TorchSide(TorchFunctionMode):
    """While it is entered, it answers every call that names a card or has a tensor on one.

    Copies to a card are queued. Any other operation first runs its stream, and is then done on the CPU.
    """

    def __init__(self, driver):
        super().__init__()
        self._driver = driver
        self._ordinal = 0
        self._streams = {}  # the current one of each card, if it is not the default
        self._pinned = weakref.WeakValueDictionary()  # storages, by address
        self._may_wait = True

    def replacements(self):
        """For the functions of `torch.cuda`."""
        return {
            "is_available": lambda: bool(self._driver.cards),
            "device_count": lambda: len(self._driver.cards),
            "current_device": lambda: self._ordinal,
            "set_device": lambda ordinal: setattr(self, "_ordinal", ordinal),
            "current_stream": lambda device="cuda": Stream(self._stream(self._card_named(device))),
            "Stream": lambda device="cuda": Stream(self._card_named(device).new_stream()),
            "stream": self._using_stream,
            "synchronize": self._synchronize,
            "set_sync_debug_mode": lambda mode: setattr(self, "_may_wait", mode != "error"),
            "CUDAGraph": object,
            "graph": self._capturing,
            "is_current_stream_capturing": lambda: self._stream(self._card_named("cuda")).is_capturing,
        }

    def _card_named(self, device):
        """None for any other kind of device."""
        if device is None or (device := torch.device(device)).type != "cuda":
            return None
        if not self._driver.cards:
            raise RuntimeError("No CUDA GPUs are available")
        ordinal = self._ordinal if device.index is None else device.index
        if ordinal >= len(self._driver.cards):
            raise RuntimeError("CUDA error: invalid device ordinal")
        return self._driver.cards[ordinal]

    def _card_of(self, tensor):
        if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.layout != torch.strided:
            return None
        address = tensor.untyped_storage().data_ptr()
        return next((card for card in self._driver.cards if card.allocation_at(address)), None)

    def _stream(self, card):
        return self._streams.get(card, card.default_stream)

    @contextmanager
    def _using_stream(self, stream):
        card = stream.queue.card
        before = self._stream(card)
        self._streams[card] = stream.queue
        try:
            yield
        finally:
            self._streams[card] = before

    @contextmanager
    def _capturing(self, graph):
        stream = Stream(self._card_named("cuda").new_stream())
        stream.queue.is_capturing = True
        with self._using_stream(stream):
            yield

    def _wait(self, stream):
        if not self._may_wait:
            raise RuntimeError("called a synchronizing CUDA operation")
        self._driver.waits += 1
        stream.run()

    def _synchronize(self, device="cuda"):
        for stream in self._card_named(device).streams.values():
            self._wait(stream)

    def _empty(self, card, shape, dtype):
        size = prod(shape) * dtype.itemsize
        try:
            memory = card.allocate(size, self._stream(card))
        except Full:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.") from None
        return torch.empty(0, dtype=dtype).set_(torch.from_numpy(memory).untyped_storage(), 0, shape)

    def _copy(self, target, source, non_blocking=False):
        to_card = self._card_of(target)
        from_card = self._card_of(source)
        if from_card is not None and from_card is not to_card:
            self._wait(self._stream(from_card))
        if to_card is None or source.requires_grad:
            return target.copy_(source)
        stream = self._stream(to_card)
        values = _borrowed(source) if from_card is to_card else source.clone()
        if source.untyped_storage().data_ptr() in self._pinned:
            stream.enqueue(partial(_refuse_changes, source, values))
        stream.enqueue(partial(_copy_now, _borrowed(target), values))
        if from_card is None and not non_blocking:
            self._wait(stream)
        return target

    def _to(self, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        here = self._card_of(tensor)
        there = here if device is None else self._card_named(device)
        dtype = dtype or tensor.dtype
        if here is there is None:
            return tensor.to(*args, copy=copy, **kwargs)
        if here is there and dtype == tensor.dtype and not copy:
            return tensor
        if there is None:
            return self._copy(torch.empty(tensor.shape, dtype=dtype), tensor)
        return self._copy(self._empty(there, tensor.shape, dtype), tensor, non_blocking)

    def _made(self, name, func, args, kwargs):
        """The result of a function that takes a `device`, such as `torch.empty`."""
        card = self._card_named(kwargs["device"])
        on_host = kwargs | {"device": _CPU}
        if kwargs.get("pin_memory"):
            pinned = func(*args, **on_host | {"pin_memory": False})
            self._pinned[pinned.data_ptr()] = pinned.untyped_storage()
            return pinned
        if name == "as_tensor" and isinstance(args[0], torch.Tensor):
            return self._to(args[0], kwargs["device"], kwargs.get("dtype"))
        if card is None:
            return func(*args, **kwargs)
        if name == "empty":
            form = func(*args, **kwargs | {"device": "meta"})
            return self._empty(card, form.shape, form.dtype)
        return self._to(func(*args, **on_host), kwargs["device"])

    def _computed(self, card, name, func, args, kwargs):
        if name in _GIVE_VALUES_TO_THE_HOST:
            self._wait(self._stream(card))
        self._stream(card).run()

        def on_card(result):
            return (
                result
                if self._card_of(result)
                else self._empty(card, result.shape, result.dtype).copy_(result)
            )

        return tree_map_only(torch.Tensor, on_card, func(*args, **kwargs))

    def _of_tensor(self, card, name, tensor, others):
        """What differs for a tensor on a card, or NotImplemented."""
        device = torch.device("cuda", card.ordinal)
        match name:
            case "device":
                return device
            case "is_cuda" | "is_cpu":
                return name == "is_cuda"
            case "cpu":
                return self._to(tensor, _CPU)
            case "numpy" | "__array__":
                raise TypeError(f"can't convert {device} device type tensor to numpy.")
            case "record_stream":
                # torch passes over a storage that it did not allocate, such as a slice of another.
                allocation = card.allocation_at(tensor.untyped_storage().data_ptr())
                if max(allocation.size, 1) == tensor.untyped_storage().nbytes():
                    allocation.streams.add(others[0].queue)
                return None
            case "__reduce_ex__":
                return torch.Tensor.to, (self._to(tensor, _CPU), device)
        return NotImplemented

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name == "to":
            return self._to(*args, **kwargs)
        if kwargs.get("device") is not None and name != "_parse_to":
            return self._made(name, func, args, kwargs)
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        cards = [self._card_of(tensor) for tensor in tensors]
        is_slicing = name == "__getitem__" and isinstance(args[1], slice)
        if not any(cards) or name in _ABOUT_THE_TENSOR or is_slicing:
            return func(*args, **kwargs)
        if name == "copy_":
            return self._copy(*args, **kwargs)
        places = {card for tensor, card in zip(tensors, cards, strict=True) if card or tensor.ndim}
        if len(places) > 1 and name not in _TAKE_INDICES:
            raise RuntimeError("Expected all tensors to be on the same device")
        card = next(filter(None, cards))
        if name in _TAKE_INDICES and (len(places) > 1 or isinstance(args[1], np.ndarray)):
            self._wait(self._stream(card))  # for the copy of the indices
        if (result := self._of_tensor(card, name, args[0], args[1:])) is not NotImplemented:
            return result
        return self._computed(card, name, func, args, kwargs)
