"""A batch of observations that lies on a device, and is compressed there."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np


@dataclass
class Remote:
    """It is indexed, copied and assigned to as an array would be, but only addresses move."""

    addresses: np.ndarray  # of each observation
    item_shape: tuple[int, ...]
    encoder: Any
    owners: object  # of the memory

    @property
    def shape(self) -> tuple[int, ...]:
        return self.addresses.shape + self.item_shape

    def __len__(self) -> int:
        return len(self.addresses)

    def __getitem__(self, index: Any) -> "Remote":
        return replace(self, addresses=self.addresses[index])

    def __setitem__(self, index: Any, other: "Remote") -> None:
        self.addresses[index] = other.addresses

    def copy(self) -> "Remote":
        """With one axis for the observations."""
        return replace(self, addresses=self.addresses.flatten())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.encoder.download(self).reshape(self.shape)
