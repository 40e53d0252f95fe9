"""The banks in tests/data. `python -m tests.bank.saved FOLDER NAME` writes one with today's code."""

import sys
from pathlib import Path

import gymnasium as gym
import numpy as np

from replaybank import Bank, CompressedReplayBuffer
from tests.bank.actors import Actor, whole_episode
from tests.bank.twin import World
from tests.pictures import slopes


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


def with_actors(chunks=2):
    """Its newest segment has a track for its own environments, and one for the chunks."""
    world = World(90, 2, "next_step", "nested", fields=["mode"]).play(5)
    actor, world.chunks = Actor(world.bank, 2, "no_final_obs", "nested", ["mode"], 1), []
    for number in range(chunks):
        actor.play(8).play_episode(2, {"number": number})
        world.chunks.append(actor.send(world.bank, world.twin))
    return world


def growing(**options):
    """It has no capacity, its own gamma, and batches that are waiting."""
    world = World(None, 2, "next_step", "nested", fields=["latent"], prioritized=True, gamma=0.9, **options)
    world.twin.capacity = 10**9
    world.batches = world.play(40).bank.batches(3)
    next(world.batches)
    return world


def without_finals():
    """Its own episodes and its one chunk's have no final observation."""
    world = World(40, fields=["mode"])
    actor = Actor(world.bank, None, None, "stack", ["mode"], 1)
    for terminated in (False, True):
        actor.play_episode(3, terminated=terminated, has_final_obs=False)
    world.chunks = [actor.send(world.bank, world.twin)]
    arguments, options, tell = whole_episode(world, 4, {"own": True}, False, False)
    world.bank.add_episode(*arguments, **options)
    tell(world.twin, "episodes")
    return world


def with_discounts():
    """It and its one chunk have two rewards for each step, discounts, and last steps that were left out."""
    world = World(60, 2, "no_final_obs", "vector", end=0.4, rewards=(2,), discounts=0.7, prioritized=True)
    actor = Actor(world.bank, 2, "no_final_obs", "vector", (), 1, discounts=0.7)
    world.chunks = [actor.play(20).send(world.bank, world.twin)]
    world.sent = world.twin.episodes()
    world.play(8).bank.update_priorities([3, 4], [0.1, 0])
    return world


def depth():
    """Its frames are under zstd, with the filter for edges."""
    zeros = np.zeros(33, np.int64)
    episode = {"obs": slopes(34, (10, 48), np.uint16), "action": zeros, "reward": zeros, "terminated": True}
    return Bank.from_episodes([episode]), episode


def scaled(**options):
    """An SB3 buffer whose actions are SB3's scaled ones, of an environment that took 2, -1 and 0.5."""
    spaces = gym.spaces.Box(0, 9, (1,)), gym.spaces.Box(-2, 2, (1,))
    buffer = CompressedReplayBuffer(5, *spaces, "cpu", gamma=0.9, **options)
    for step, action in enumerate([1, -0.5, 0.25]):
        obs = np.full((1, 1), step, np.float32)
        buffer.add(obs, obs + 1, np.full((1, 1), action), np.ones(1), np.zeros(1), [{}])
    return buffer


if __name__ == "__main__":
    folder, name = Path(sys.argv[1]), sys.argv[2]
    folder.mkdir(exist_ok=True)
    if name == "chunks":
        for number, chunk in enumerate(with_actors().chunks):
            (folder / f"{number}.chunk").write_bytes(chunk.to_bytes())
    elif name in ("chunk_without_finals", "chunk_with_discounts"):
        name = name.removeprefix("chunk_")
        (folder / f"{name}.chunk").write_bytes(globals()[name]().chunks[0].to_bytes())
    elif name == "depth":
        depth()[0].save(folder / "depth.snapshot")
    elif name == "chunk_depth":
        bank, episode = depth()
        recorder = bank.recorder()
        recorder.add_episode(**episode)
        (folder / "depth.chunk").write_bytes(recorder.take().to_bytes())
    elif name in ("with_actors", "without_finals", "with_discounts"):
        globals()[name]().bank.save(folder / f"{name}.snapshot")
    else:
        (world := globals()[name](directory=folder / name)).bank.close()
        (folder / name / "writer.lock").unlink()
