"""The banks in tests/data. `python -m tests.bank.saved FOLDER` writes them with today's code."""

import sys
from pathlib import Path

import numpy as np

from tests.bank.twin import World


def small(**options):
    return World(20, 2, "next_step", "nested", fields=("latent", "mode"), prioritized=True, **options).play(
        15
    )


def updated(**options):
    world = small(**options)
    world.bank.flush()
    world.bank.update(world.bank.ids[3:5], latent=np.full((2, 80), 7))
    for each in world.twin.held[3:5]:
        each.fields["latent"] = np.full(80, 7, np.float32)
    return world


def patched(**options):
    """Its observations are too large for the manifest, and have changed since they were first written."""
    world = World(2100, obs="vector", **options).play(2100)
    world.bank.flush()
    return world.play(40)


if __name__ == "__main__":
    for build in (updated, patched):
        folder = Path(sys.argv[1]) / build.__name__
        build(directory=folder).bank.close()
        (folder / "writer.lock").unlink()
