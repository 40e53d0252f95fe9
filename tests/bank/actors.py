"""Actors that play into recorders, and tell a twin of each step when its chunk arrives."""

import pickle

import numpy as np

from replaybank import Chunk
from tests.bank.twin import World, reward_shape, stack


def whole_episode(world, steps, meta=None, terminated=True, has_final_obs=True):
    """The arguments of `add_episode`, and a function that gives the episode to a twin."""
    obs = [world.observe(99, step + steps, steps) for step in range(steps + has_final_obs)]
    actions, rewards = [world.action_space.sample() for _ in range(steps)], np.arange(steps) + 1.0
    if world.rewards:
        rewards = np.array([world.reward() for _ in range(steps)])
    fields = [
        {name: space.sample() for name, space in world.fields.items()} | discount
        for discount in world.some_discounts(steps)
    ]

    def tell(twin, stream):
        for t in range(steps):
            flags = (terminated, not terminated) if t == steps - 1 else (False, False)
            next_obs = obs[min(t + 1, len(obs) - 1)]
            twin.add(stream, obs[t], actions[t], rewards[t], next_obs, *flags, **fields[t])
        twin.all[-1].meta = meta or {}
        twin.all[-1].has_next_obs = has_final_obs

    stacked = world.stacked(fields)
    arguments = stack(world.space, obs), stack(world.action_space, actions), rewards
    return arguments, stacked | {"terminated": terminated, "meta": meta, "has_final_obs": has_final_obs}, tell


class Actor:
    def __init__(self, bank, n_envs, autoreset, obs, fields, seed, action="discrete", discounts=0):
        self.world = World(9, n_envs, autoreset, obs, action, fields, 0.15, reward_shape(bank), discounts)
        self.world.rng, self.world.clock = np.random.default_rng(seed), [1000 * seed] * (n_envs or 1)
        self.world.start = self.world.clock.copy()
        self.recorder = pickle.loads(pickle.dumps(bank.recorder(n_envs=n_envs, autoreset=autoreset)))
        self.events, self.running, self.lost = [], set(), False

    def play(self, steps):
        for _ in range(steps):
            arguments, fields, real = self.world.step()
            self.recorder.add(*arguments, **fields)
            self.events += real
        return self

    def end_episode(self, env):
        """The environment goes on from the same observation, so only the call shows the reset."""
        self.world.ended[env] = False
        self.recorder.end_episode([env] if self.world.n_envs else None)
        self.events.append(((env,), None))

    def play_episode(self, steps, meta=None, **ending):
        arguments, options, tell = whole_episode(self.world, steps, meta, **ending)
        self.recorder.add_episode(*arguments, **options)
        self.events.append(tell)

    def send(self, bank, twin, arrives=True):
        held, chunk = len(self.recorder), Chunk.from_bytes(self.recorder.take().to_bytes())
        assert (len(chunk), len(self.recorder)) == (held, 0)
        if not held:
            return None
        events, self.events, first = self.events, [], len(twin.all)
        if arrives and self.lost:
            for env in range(len(self.world.clock)):
                twin.cut((self, env))
        for event in events:
            if callable(event):
                if arrives:
                    event(twin, self)
                continue
            (env, *step), fields = event
            if arrives and fields is None:
                twin.cut((self, env), *step)
            elif arrives:
                twin.add((self, env), *step, **fields)
                twin.all[-1].is_first = env not in self.running
            self.running = self.running - {env} if fields is None or any(step[-2:]) else self.running | {env}
        self.lost = not arrives
        if arrives:
            assert bank.add_chunk(chunk).tolist() == list(range(first, len(twin.all)))
        return chunk
