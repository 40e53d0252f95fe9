"""Moving experience to and from local Minari datasets. Needs the `minari` extra."""

from replaybank.adapters.minari.exporting import export_dataset
from replaybank.adapters.minari.filling import fill_buffer
from replaybank.adapters.minari.importing import import_dataset
from replaybank.adapters.minari.runs import export_run

__all__ = ["export_dataset", "export_run", "fill_buffer", "import_dataset"]
