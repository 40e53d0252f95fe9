"""A `Bank` written with plain lists, and scripted environments whose frames say where they come from."""

from dataclasses import dataclass, field

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from replaybank import Bank
from replaybank.schema.tree import mapped


def stack(space, values):
    return concatenate(space, values, create_empty_array(space, len(values)))


def stacked(values):
    """The same with no space."""
    return mapped(lambda *each: np.stack(each), *values)


def leaves(value):
    if isinstance(value, dict | tuple):
        return [
            leaf for inner in (value.values() if isinstance(value, dict) else value) for leaf in leaves(inner)
        ]
    return [np.asarray(value)]


def same(a, b):
    return all(np.array_equal(x, y) or same_bits(x, y) for x, y in zip(leaves(a), leaves(b), strict=True))


def same_bits(a, b):
    return (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


@dataclass
class Transition:
    id: int
    env: int
    obs: object
    action: object
    reward: float
    next_obs: object
    terminated: bool
    truncated: bool
    fields: dict
    is_first: bool
    following: "Transition | None" = None
    before: "Transition | None" = field(default=None, repr=False)
    meta: dict = field(default_factory=dict)
    final_reward: float = 0.0
    has_next_obs: bool = True
    discount: object = 1.0  # a number, or one for each entry of the reward

    @property
    def is_dead_end(self):
        return not (self.has_next_obs or self.terminated)

    @property
    def is_last(self):
        return self.terminated or self.truncated


def discounted(steps, gamma):
    """The sum of their rewards, and the discount for what follows them."""
    total = np.zeros(np.shape(steps[0].reward))
    discount = total + 1
    for each in steps:
        total = total + discount * each.reward
        discount = discount * gamma * each.discount
    return total, discount


class Twin:
    """It is given the true transitions one at a time, so it knows nothing of autoreset modes."""

    def __init__(self, capacity):
        self.capacity, self.all, self.newest = capacity, [], {}

    def add(self, env, obs, action, reward, next_obs, terminated, truncated, discount=1.0, **fields):
        before = self.newest.get(env)
        # A reset with no flag shows only against a transition that is still held.
        is_held = before and before.id >= len(self.all) - (self.capacity or np.inf)
        if is_held and not before.is_last and not same(before.next_obs, obs):
            before.truncated = True
        is_first = before is None or before.is_last
        new = Transition(
            len(self.all), env, obs, action, reward, next_obs, terminated, truncated, fields, is_first
        )
        new.discount = discount
        if before:
            before.following, new.before = new, before
        self.newest[env] = new
        self.all.append(new)

    def cut(self, env, obs=None, action=None, reward=0.0, *_):
        """With more arguments, they are those of a last step that is not stored."""
        if (before := self.newest.get(env)) and not before.is_last:
            before.truncated = True
            if np.any(reward) and same(before.next_obs, obs):
                before.final_reward = reward

    @property
    def held(self):
        return self.all[-(self.capacity or 0) :]

    def window(self, id, n_steps):
        steps = [self.all[id]]
        while len(steps) < n_steps and not steps[-1].is_last and steps[-1].following:
            steps.append(steps[-1].following)
        return steps

    def summed(self, id, n_steps):
        """The steps of an n-step sum."""
        first, *others = self.window(id, n_steps)
        return [first, *(each for each in others if not each.is_dead_end)]

    def return_to_go(self, id, gamma):
        steps = self.window(id, np.inf)
        total, discount = discounted(steps, gamma)
        return total + discount * steps[-1].final_reward

    def episode_of(self, id):
        """What is held of its episode."""
        first = self.all[id]
        while (
            not first.is_first
            and first.before
            and not first.before.is_last
            and first.before.id >= self.held[0].id
        ):
            first = first.before
        return self.window(first.id, np.inf)

    def episodes(self):
        windows = [self.window(first.id, np.inf) for first in self.held if first.is_first]
        return [steps for steps in windows if steps[-1].is_last]

    def sequences(self, length, cross_episodes):
        """Every possible sequence, as a tuple of (id, is_closing)."""
        found = []
        for env in self.newest:
            steps = []
            for each in self.held:
                if each.env == env:
                    steps += [(each.id, False)] + [(each.id, True)] * (each.is_last and each.has_next_obs)
            runs = [tuple(steps[at : at + length]) for at in range(len(steps) - length + 1)]
            found += [run for run in runs if cross_episodes or not any(map(self._ends, run[:-1]))]
        return found

    def _ends(self, step):
        id, is_closing = step
        return is_closing or not self.all[id].has_next_obs


def assert_tree(found, space, expected):
    for a, b in zip(leaves(found), leaves(stack(space, expected)), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        if not same_bits(a, b):
            np.testing.assert_array_equal(a, b)
            raise AssertionError(f"{a} and {b} differ in their bits")
    assert type(found) is type(stack(space, expected))


def assert_observations(bank, found, expected, keys=None):
    space = bank.observation_space
    if keys is not None:
        space = spaces.Dict([(key, part) for key, part in space.items() if key in keys])
        expected = [{key: each[key] for key in space} for each in expected]
        assert list(found) == list(space)
    assert_tree(found, space, expected)


def reward_shape(bank):
    return () if bank.reward_space is None else bank.reward_space.shape


def assert_steps(bank, action, reward, fields, steps):
    """The values of some single steps, in which None stands for zeros. Without discounts, each is 1."""

    def assert_values(found, space, read):
        zeros = mapped(lambda array: array[0] * 0, create_empty_array(space))
        assert_tree(found, space, [zeros if each is None else read(each) for each in steps])

    rewards = spaces.Box(0, 1, reward_shape(bank))
    assert_values(action, bank.action_space, lambda each: each.action)
    assert_values(reward, rewards, lambda each: np.float32(each.reward))
    assert [name for name in fields if name != "discount"] == list(bank.fields)
    for name, space in bank.fields.items():
        assert_values(fields[name], space, lambda each, name=name: each.fields[name])
    if "discount" in fields:
        assert_values(
            fields["discount"], rewards, lambda each: np.full(rewards.shape, each.discount, np.float32)
        )
    else:
        assert all(np.all(each.discount == 1) for each in steps if each)


def assert_batch(bank, batch, twin, n_steps=1, gamma=0.99, keys=None):
    windows = [twin.summed(id, n_steps) for id in batch.id]
    assert set(batch.id) <= {each.id for each in twin.held}
    assert_observations(bank, batch.obs, [w[0].obs for w in windows], keys)
    assert_observations(bank, batch.next_obs, [w[-1].next_obs for w in windows], keys)
    assert_tree(batch.action, bank.action_space, [w[0].action for w in windows])
    assert list(batch.fields) == list(bank.fields)
    for name, space in bank.fields.items():
        assert_tree(batch.fields[name], space, [w[0].fields[name] for w in windows])
    assert batch.terminated.tolist() == [w[-1].terminated for w in windows]
    assert batch.truncated.tolist() == [w[-1].truncated for w in windows]
    sums = [discounted(w, gamma) for w in windows]
    np.testing.assert_allclose(batch.reward, [total for total, _ in sums], 1e-5)
    discounts = [
        x * (w[-1].has_next_obs and not w[-1].terminated) for w, (_, x) in zip(windows, sums, strict=True)
    ]
    np.testing.assert_allclose(batch.discount, discounts, 1e-5, 1e-37)
    assert (batch.weight == 0).tolist() == [w[0].is_dead_end for w in windows]
    kinds = [
        (x.dtype.name, x.shape)
        for x in (batch.reward, batch.discount, batch.weight, batch.terminated, batch.id)
    ]
    assert kinds[:2] == [("float32", (len(windows), *reward_shape(bank)))] * 2
    assert kinds[2:] == [(name, (len(windows),)) for name in ("float32", "bool", "int64")]


def assert_episodes(bank, expected, ids=True):
    assert len(bank.episodes) == len(expected)
    for episode, steps in zip(bank.episodes, expected, strict=True):
        assert not ids or episode.id.tolist() == [each.id for each in steps]
        assert (len(episode), episode.terminated) == (len(steps), steps[-1].terminated)
        assert episode.meta == steps[-1].meta
        assert np.array_equal(episode.total_reward, sum(each.reward + each.final_reward for each in steps))
        assert episode.has_final_obs == steps[-1].has_next_obs
        final = [steps[-1].next_obs] * steps[-1].has_next_obs
        assert_tree(episode.obs[:], bank.observation_space, [each.obs for each in steps] + final)
        assert_steps(bank, episode.action, episode.reward, episode.fields, steps)


def assert_sequences(bank, found, twin, runs, keys=None):
    """`runs` are some of `Twin.sequences`."""
    steps = [(twin.all[id], is_closing) for run in runs for id, is_closing in run]
    assert found.id.tolist() == [[-1 if is_closing else id for id, is_closing in run] for run in runs]
    flat = mapped(lambda array: array.reshape(len(steps), *array.shape[2:]), found._replace(weight=()))
    assert_observations(
        bank, flat.obs, [x.next_obs if is_closing else x.obs for x, is_closing in steps], keys
    )
    assert_steps(
        bank, flat.action, flat.reward, flat.fields, [None if is_closing else x for x, is_closing in steps]
    )
    assert flat.is_first.tolist() == [x.is_first and not is_closing for x, is_closing in steps]
    assert flat.is_terminal.tolist() == [x.terminated and is_closing for x, is_closing in steps]


def assert_whole_episodes(bank, found, among, length=None, keys=None):
    """`found` is from `sample_episodes`, and `among` are the twin's episodes that it may draw."""
    by_first = {steps[0].id: steps for steps in among}
    drawn = [by_first[id] for id in found.id]
    length = length or max(map(len, drawn))
    assert found.weight.tolist() == [1] * len(drawn)
    for row, steps in enumerate(drawn):
        each = mapped(lambda array, row=row: array[row], found)
        padded = (steps + [None] * length)[:length]
        assert_steps(bank, each.action, each.reward, each.fields, padded)
        for mask in (each.action_mask, each.reward_mask, each.fields_mask):
            assert mask.tolist() == [step is not None for step in padded]
        seen = ([step.obs for step in steps] + [steps[-1].next_obs] * steps[-1].has_next_obs)[: length + 1]
        zeros = mapped(np.zeros_like, seen[0])
        assert_observations(bank, each.obs, seen + [zeros] * (length + 1 - len(seen)), keys)
        assert each.obs_mask.tolist() == [at < len(seen) for at in range(length + 1)]
        is_shown = steps[-1].terminated and len(seen) > len(steps)
        assert np.flatnonzero(each.is_terminal).tolist() == [len(steps)] * is_shown


def assert_stats(readable, steps):
    found = readable.stats()
    assert list(found["fields"]) == list(readable.fields)
    parts = [
        (found["obs"], readable.observation_space, [each.obs for each in steps]),
        (found["action"], readable.action_space, [each.action for each in steps]),
        (found["reward"], spaces.Box(0, 1, reward_shape(readable)), [each.reward for each in steps]),
    ]
    for name, space in readable.fields.items():
        if name != "narrow":  # whose NaNs and huge values have no useful statistics
            parts.append((found["fields"][name], space, [each.fields[name] for each in steps]))
    for stats, space, values in parts:
        mapped(assert_stats_of, stack(space, values), stats)


def assert_stats_of(array, stats):
    if array.shape[1:] == IMAGE.shape:
        assert stats is None
        return
    x = array.astype(np.float64)
    expected = x.mean(0), x.std(0), x.min(0), x.max(0), *np.quantile(x, [0.01, 0.99], axis=0)
    for a, b in zip(stats, expected, strict=True):
        assert (a.dtype, a.shape) == (np.float64, x.shape[1:])
        np.testing.assert_allclose(a, b, 1e-9, 1e-12)


def assert_holds(bank, twin):
    assert bank.ids.tolist() == [each.id for each in twin.held]
    assert len(bank) == len(twin.held)
    if len(bank):
        assert_batch(bank, bank.get(bank.ids, n_steps=3, gamma=0.9), twin, 3, 0.9)


def frame(env, step):
    """A picture whose first row spells out its environment and its step."""
    pixels = np.full((24, 24), step % 5, np.uint8)
    pixels[0, :3] = env, step // 256, step % 256
    return pixels


def frames(env, step, start):
    return np.stack([frame(env, max(step - back, start)) for back in (2, 1, 0)])


def state(env, step, start):
    """A vector with values that only their bits tell apart."""
    return np.float32(
        [env, step, step / 7, -0.0 if step % 2 else 0.0, np.nan if step % 11 == 3 else 1, 0, 0.5]
    )


class MostlyNarrow(spaces.Box):
    """For a while it gives bits, small whole numbers or bfloat16; and now and then an entry that is none."""

    kind = 0

    def seed(self, seed=None):
        self.kind = 0
        return super().seed(seed)

    def sample(self):
        rng = self.np_random
        if rng.random() < 0.03:
            self.kind = rng.integers(3)
        if self.kind == 2:
            values = (rng.standard_normal(self.shape, np.float32).view(np.uint32) & 0xFFFF0000).view(
                np.float32
            )
        else:
            values = rng.integers(*[(0, 2), (-128, 128)][self.kind], self.shape).astype(np.float32)
        if rng.random() < 0.02:
            odd = [rng.integers(1 << 32), 0x7FC00000, 0xFFC00001, 0x80000000]  # any, two NaNs and -0.0
            values.view(np.uint32)[rng.integers(len(values))] = odd[rng.integers(4)]
        return values


IMAGE = spaces.Box(0, 255, (3, 24, 24), np.uint8)
OBSERVATIONS = {
    "stack": (IMAGE, frames),
    "vector": (
        spaces.Box(0, np.inf, (2,), np.float64),
        lambda env, step, start: np.array([env, step], float),
    ),
    "nested": (
        spaces.Dict(a=spaces.Tuple([IMAGE, spaces.Discrete(3, start=-1)]), b=spaces.MultiBinary(2)),
        lambda env, step, start: {"a": (frames(env, step, start), step % 3 - 1), "b": np.int8([step % 2, 1])},
    ),
    "state": (spaces.Box(-np.inf, np.inf, (7,)), state),
    "state and stack": (
        spaces.Dict(a=IMAGE, b=spaces.Box(-np.inf, np.inf, (7,))),
        lambda *moment: {"a": frames(*moment), "b": state(*moment)},
    ),
}
ACTIONS = {
    "discrete": spaces.Discrete(300, start=-5),
    "nested": spaces.Tuple(
        [spaces.Box(-1, 1, (2,), np.float64), spaces.Dict(keys=spaces.MultiDiscrete([2, 7]))]
    ),
}
FIELDS = {
    "latent": spaces.Box(-1, 1, (80,)),
    "mode": spaces.Discrete(4, start=1),
    "narrow": MostlyNarrow(-np.inf, np.inf, (13,)),
}


class World:
    """Environments that play at random into a bank, as a vector in that mode would, and into its twin."""

    def __init__(
        self,
        capacity,
        n_envs=None,
        autoreset=None,
        obs="stack",
        action="discrete",
        fields=(),
        end=0.15,
        rewards=(),
        discounts=0,
        **options,
    ):
        """`rewards` is the shape of one, and `discounts` the share of the calls that give discounts."""
        self.rewards = rewards
        self.least_reward = 0  # of each entry
        self.discounts = discounts
        if rewards:
            options["reward_space"] = spaces.Box(0, 9, rewards)
        (self.space, self.observe), self.action_space = OBSERVATIONS[obs], ACTIONS[action]
        self.fields, self.end = {name: FIELDS[name] for name in fields}, end
        self.n_envs, self.autoreset, self.rng = n_envs, autoreset, np.random.default_rng(0)
        for space in (self.action_space, *self.fields.values()):
            space.seed(0)
        self.clock, self.start, self.ended = ([0] * (n_envs or 1) for _ in range(3))
        options = {"n_envs": n_envs, "autoreset": autoreset, "fields": self.fields, "seed": 0} | options
        self.bank, self.twin = Bank(capacity, self.space, self.action_space, **options), Twin(capacity)

    def reset(self, env):
        """As a caller may do at any time, with no flag."""
        self.start[env] = self.clock[env] = self.clock[env] + 1
        self.ended[env] = False

    def end_episode(self, envs=None):
        """A reset that gives the same observation again, so that only the call tells of it."""
        self.bank.end_episode(envs)
        for env in range(len(self.clock)) if envs is None else envs:
            self.twin.cut(env)
            self.ended[env] = False

    def look(self, env):
        return self.observe(env, self.clock[env], self.start[env])

    def reward(self):
        if not self.rewards:
            return float(self.rng.integers(1, 9))
        return (
            self.rng.integers(1, 9, self.rewards) * (self.rng.random(self.rewards) < 0.7) / 2
            + self.least_reward
        )

    def some_discounts(self, count):
        """The keywords for each of the steps of one call: none, or a discount of either shape."""
        if not self.discounts or self.rng.random() >= self.discounts:
            return [{}] * count
        shape = self.rewards if self.rng.random() < 0.5 else ()
        return [{"discount": each} for each in self.rng.choice([1, 1, 1, 0.9, 0.25, 0], (count, *shape))]

    def stacked(self, fields):
        """The keywords of one call, from those of its steps."""
        arrays = {name: stack(space, [each[name] for each in fields]) for name, space in self.fields.items()}
        return arrays | {
            name: np.array([each[name] for each in fields]) for name in fields[0].keys() - arrays
        }

    def step(self, envs=None):
        """The arguments of one `add`, and the true transitions. One with no fields only cuts an episode."""
        envs = range(len(self.clock)) if envs is None else envs
        rows, real, final = [], [], np.full(len(envs), None, object)
        discounts = self.some_discounts(len(envs))
        for place, env in enumerate(map(int, envs)):
            obs, action = self.look(env), self.action_space.sample()
            fields = {name: space.sample() for name, space in self.fields.items()} | discounts[place]
            if self.ended[env]:
                self.reset(env)
                rows.append(
                    (
                        obs,
                        action,
                        np.zeros(self.rewards) if self.rewards else 0.0,
                        self.look(env),
                        False,
                        False,
                        fields,
                    )
                )
                continue
            self.clock[env] += 1
            flags = [bool(x) for x in self.rng.random(2) < self.end / 2]
            row = [obs, action, self.reward(), self.look(env), *flags]
            real.append(((env, *row), fields))
            if any(flags) and self.autoreset == "next_step":
                self.ended[env] = True
            elif any(flags):
                self.reset(env)
                if self.autoreset == "same_step":
                    final[place], row[3] = row[3], self.look(env)
                elif self.autoreset == "no_final_obs":
                    real[-1], row[3] = (
                        ((env, *row[:3], obs, *flags), fields if flags[0] else None),
                        self.look(env),
                    )
            rows.append((*row, fields))
        if self.n_envs is None:
            return rows[0][:6], rows[0][6], real
        obs, action, reward, next_obs, terminated, truncated, fields = zip(*rows, strict=True)
        arguments = stack(self.space, obs), stack(self.action_space, action), np.array(reward)
        arguments += (
            stack(self.space, next_obs),
            np.array(terminated),
            np.array(truncated),
            {"final_obs": final},
        )
        return arguments, self.stacked(fields), real

    def final_obs(self, arguments):
        """Those in the info of one `add`, as a whole batch."""
        final = [self.look(0) if each is None else each for each in arguments[6]["final_obs"]]
        return stack(self.space, final)

    def many_steps(self, count):
        """The same as `step`, for one `extend`."""
        steps = [self.step() for _ in range(count)]
        has_discounts = any("discount" in fields for _, fields, _ in steps)
        for arguments, fields, _ in steps:
            if self.autoreset == "same_step":
                fields["final_obs"] = self.final_obs(arguments)
            if has_discounts:  # Those of one call must have one shape.
                discounts = np.transpose(fields.get("discount", 1))
                fields["discount"] = np.broadcast_to(discounts, np.shape(arguments[2])[::-1]).T
        given = stacked([(tuple(arguments[:6]), fields) for arguments, fields, _ in steps])
        return *given, [each for _, _, real in steps for each in real]

    def record(self, real):
        for arguments, fields in real:
            self.twin.cut(*arguments) if fields is None else self.twin.add(*arguments, **fields)

    def play(self, steps):
        for _ in range(steps):
            arguments, fields, real = self.step()
            self.bank.add(*arguments, **fields)
            self.record(real)
        return self
