"""The small buffers whose files lie in tests/data, beside what each must hold.

`python -m tests.buffers.saved FOLDER NAME...` writes them. Those of a released version are never rewritten.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
from gymnasium import spaces

import replaybank
from tests.play import DictPlay, Play, ScaledPlay


class GoalPlay(DictPlay):
    def __init__(self):
        super().__init__()
        image, vector = self.space["image"], self.space["vector"]
        self.space = spaces.Dict(observation=image, achieved_goal=vector, desired_goal=vector)

    def keyed(self, image):
        goal = super().keyed(image)["vector"]
        return {"observation": image, "achieved_goal": goal, "desired_goal": goal + 1}


def replay(play, cls=replaybank.CompressedReplayBuffer, rows=12, **options):
    buffer = play.build(cls, rows * play.n_envs, **options)
    play.fill(rows + 5, buffer)
    return buffer


def prioritized():
    buffer = replay(DictPlay(n_envs=2), replaybank.CompressedDictReplayBuffer, prioritized=True, n_steps=3)
    buffer.update_priorities(np.arange(10, 34), np.arange(24))
    buffer.mark_gap()
    return buffer


def record(cls):
    buffer, play = cls((20, 28), 3, 6, [np.uint8, np.float32, np.int16, np.float32]), Play((20, 28, 3))
    for step in range(8):
        buffer.add(play.draw(), step / 2, step, (-step, 0.5))
    return buffer


def dummy():
    buffer = replaybank.DummyRecordBuffer()
    buffer.add()
    return buffer


def with_resets(play, **options):
    """The environments are reset with no `done` before rows 9 and 14, of 17."""
    buffer, play.end = play.build(replaybank.CompressedReplayBuffer, 12 * play.n_envs, **options), 0
    for steps in (9, 5, 3):
        play.reset()
        play.fill(steps, buffer)
    return buffer


def cleared():
    play = Play(n_envs=2)
    buffer = replay(play, prioritized=True)
    buffer.reset()
    play.fill(5, buffer)
    buffer.update_priorities(np.arange(48, 58), np.arange(10))
    return buffer


LEAN = {"optimize_memory_usage": True, "handle_timeout_termination": False}
VERSION_1 = {
    "tiles": lambda: replay(Play(n_envs=2)),
    "wide": lambda: replay(Play((1, 9, 300), np.float32, depth=2)),
    "zstd": lambda: replay(Play((14, 15, 3), axis=-1, depth=2, kind="photo"), compression_method="zstd"),
    "lean": lambda: replay(
        Play(depth=1, kind="noise"), optimize_memory_usage=True, handle_timeout_termination=False
    ),
    "prioritized": prioritized,
    "her": lambda: replay(GoalPlay(), replaybank.CompressedHerReplayBuffer, env=None, copy_info_dict=True),
    "record": lambda: record(replaybank.RecordBuffer),
    "frameless": lambda: record(replaybank.FramelessRecordBuffer),
    "dummy": dummy,
}
VERSION_2 = {
    "rice": lambda: replay(Play(n_envs=2, depth=2, kind="shaded"), rows=40),
    "palette": lambda: replay(Play((3, 20, 28), depth=2, kind="palette"), rows=4, compression_method="zstd"),
}
# Every kind again as the last release of version 2 wrote it, and the cases that version 3 stores differently.
VERSION_2 |= {
    name: VERSION_1[name] for name in ("prioritized", "her", "record", "frameless", "dummy", "lean")
}
VERSION_2 |= {
    "resets": lambda: with_resets(Play(n_envs=2), n_steps=1),
    "resets-plain": lambda: with_resets(Play((3,), np.float32, depth=1, kind="noise", n_envs=2), n_steps=3),
    "lean-plain": lambda: replay(Play((3,), np.float32, depth=1, kind="noise", n_envs=2), **LEAN),
    "lean-stacks": lambda: replay(Play(n_envs=2), **LEAN),
    "small": lambda: replay(Play((10, 10, 4), bool, depth=1), rows=12),
    "cleared": cleared,
}
VERSION_3 = {
    name: (VERSION_1 | VERSION_2)[name] for name in ("tiles", "prioritized", "her", "record", "lean-plain")
}
VERSION_4 = {
    "tiles": VERSION_1["tiles"],
    "matches": lambda: replay(Play((3, 12, 28), depth=1, n_envs=2, kind="scrolling")),
    "raw": lambda: replay(Play((1, 20, 28), depth=1, kind="noise"), rows=6),
    "scaled": lambda: replay(ScaledPlay(frame=(12, 14, 3), axis=-1, depth=2), rows=6),
    "wide-ids": lambda: replay(Play((1, 1024, 1032), depth=1), rows=1),
}
VERSIONS = {1: VERSION_1, 2: VERSION_2, 3: VERSION_3, 4: VERSION_4}
BUILDERS = {name: build for version in VERSIONS.values() for name, build in version.items()}


def contents(buffer):
    """Everything that a user can read from a buffer, as named arrays."""
    names = "observations next_observations frames actions rewards dones timeouts gaps"
    names += " features ep_start ep_length"
    found = {
        "length": len(buffer) if hasattr(buffer, "__len__") else [buffer.size(), buffer.pos, buffer.n_steps]
    }
    for name in names.split():
        value = getattr(buffer, name, None)
        if isinstance(value, dict):
            found |= {f"{name}.{key}": array for key, array in value.items()}
        elif value is not None:
            found[name] = value
    if getattr(buffer, "prioritized", False):
        np.random.seed(0)
        found["weights"] = buffer.sample(50).weights.numpy()
    return {name: np.asarray(value) for name, value in found.items()}


if __name__ == "__main__":
    for name in sys.argv[2:]:
        buffer, stem = BUILDERS[name](), Path(sys.argv[1]) / name
        buffer.save(stem.with_suffix(".snapshot"))
        stem.with_suffix(".pkl").write_bytes(pickle.dumps(buffer))
        np.savez_compressed(stem.with_suffix(".npz"), **contents(buffer))
