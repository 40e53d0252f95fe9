"""Where a ring's batches are decoded: on the host, or from a copy on a torch device."""

import torch as th

from replaybank._saved import State
from replaybank.device import opening
from replaybank.storage.observations import ObservationRing
from replaybank.storage.outlet import Outlet


class Placement:
    def __init__(self, ring: ObservationRing) -> None:
        self._ring = ring
        self.outlet: Outlet | None = None  # None is the host

    @property
    def device(self) -> th.device | None:
        return None if self.outlet is None else self.outlet.device

    def _use(self, outlet: Outlet | None) -> None:
        self.outlet = outlet
        if outlet is not None:
            outlet.serve(self._ring.stores)

    def place(self, device: th.device | None) -> None:
        """Keep a copy on `device` from now on, or none."""
        if device is None:
            self._use(None)
            return
        try:
            self._use(opening.open_outlet(device))
        except ModuleNotFoundError as error:
            self._use(opening.copying_instead(device, error))

    def pickled(self) -> dict[str, str | None]:
        return {"storage_device": None if self.device is None else str(self.device)}

    def place_again(self, state: State) -> None:
        """As it was `pickled`, perhaps on another machine."""
        device = state.get("storage_device")
        self._use(None if device is None else opening.open_again(device))

    def memory(self) -> dict[str, int]:
        """The ring's, and that of any copy."""
        copy = {} if self.outlet is None else {"device copy": self.outlet.nbytes}
        return dict(self._ring.memory()) | copy
