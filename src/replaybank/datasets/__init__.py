"""Reading the data sets of offline RL and imitation learning. HDF5 and zarr need the `datasets` extra."""

from replaybank.datasets.reading import read

__all__ = ["read"]
