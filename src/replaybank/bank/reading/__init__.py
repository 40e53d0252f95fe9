"""The ways out: choosing what makes a batch, and turning that into arrays."""

# Pickled batches from an earlier release name these here.
from replaybank.bank.batches import Batch, Sequences

__all__ = ["Batch", "Sequences"]
