"""A stand-in for a machine with NVIDIA cards, on which the library's own CUDA code runs unchanged.

| file | stands in for |
|---|---|
| `hardware.py`, `checked.cpp` | cards: their memory and streams, and kernels that may touch no other |
| `driver.py`, `libcuda.cpp`, `cubin.py` | `libcuda.so.1`, under NVIDIA's real bindings and NVRTC |
| `torch_side.py`, `jax_side.py` | the CUDA builds of the two frameworks |

It follows NVIDIA's, torch's and JAX's documentation. It shows neither speed nor what real threads would do.
"""
