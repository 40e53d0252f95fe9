"""Mirrors of the stores on a torch device, from which batches are decoded where they are used.

The host's store stays the master copy. A mirror catches up before each read, and can be dropped at any time.
"""
