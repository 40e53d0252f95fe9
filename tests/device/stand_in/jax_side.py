"""JAX for CUDA. Its CPU device is taken for card 0, and its callbacks get what they would get there."""

import weakref
from types import SimpleNamespace

import jax
import numpy as np
from jax.experimental import buffer_callback as callbacks

from replaybank.device import jax_backend
from tests.device.stand_in.hardware import Allocation

_ARRAY = type(jax.device_put(np.zeros(0)))
_AS_XLA_DESCRIBES_A_CARD = SimpleNamespace(
    client=SimpleNamespace(platform_version="PJRT C API\ncuda 13000"), local_hardware_id=0
)


def install(driver, patch):
    card = driver.cards[0]
    stream = card.new_stream()
    card_of = jax_backend.card_of
    buffer_callback = callbacks.buffer_callback
    unsafe_buffer_pointer = _ARRAY.unsafe_buffer_pointer

    def pointer(array):
        """The memory of an array is the card's for as long as the array lives."""
        address = unsafe_buffer_pointer(array)
        allocation = Allocation(address, array.nbytes)
        card.hold(allocation)
        weakref.finalize(array, allocation.free)
        return address

    def call_on_card(callback, context, *buffers):
        """A callback's buffers are the card's until its work on JAX's stream is done."""
        lent = []

        def lend(buffer):
            memory = np.asarray(buffer)
            lent.append(Allocation(memory.ctypes.data, memory.nbytes))
            card.hold(lent[-1])
            return SimpleNamespace(__cuda_array_interface__=memory.__array_interface__)

        try:
            callback(SimpleNamespace(stream=stream.handle), *jax.tree.map(lend, buffers))
            stream.run()
        finally:
            for allocation in lent:
                allocation.free()

    def on_card(callback, *others, **options):
        return buffer_callback(lambda *given: call_on_card(callback, *given), *others, **options)

    def counted(wait):
        def counting(*arguments, **options):
            driver.waits += 1
            return wait(*arguments, **options)

        return counting

    patch.setattr(jax_backend, "card_of", lambda device: card_of(_AS_XLA_DESCRIBES_A_CARD))
    patch.setattr(callbacks, "buffer_callback", on_card)
    patch.setattr(_ARRAY, "unsafe_buffer_pointer", pointer)
    patch.setattr(_ARRAY, "block_until_ready", counted(_ARRAY.block_until_ready))
    # NumPy reads a CPU array's memory with no call that could be counted.
    patch.setattr(jax_backend.JaxBackend, "download", counted(jax_backend.JaxBackend.download))
