"""Batches on a device, for torch and JAX, and frames that are decoded and encoded there."""
