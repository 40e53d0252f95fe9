"""A bank fed by a real vector holds what each of its environments gives when it is played alone."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from torch.utils._pytree import tree_map

from replaybank import Bank

NEXT_STEP, SAME_STEP, DISABLED = MODES = [AutoresetMode[x] for x in ("NEXT_STEP", "SAME_STEP", "DISABLED")]
N_ENVS, SEED, GAMMA = 3, 5, 0.5
RESET = "reset"
modes = pytest.mark.parametrize("mode", MODES, ids=lambda mode: mode.value)


def cart_pole():
    return gym.make("CartPole-v1", max_episode_steps=16)


def nested_cart_pole():
    env = cart_pole()
    parts = spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 255, (24, 24), np.uint8)])

    def observe(state):
        picture = np.zeros((24, 24), np.uint8)
        picture[int(12 + 40 * state[2]) % 24] = 255
        return {"state": state, "parts": (int(state[0] > 0), picture)}

    return wrappers.TransformObservation(env, observe, spaces.Dict(state=env.observation_space, parts=parts))


TASKS = {
    "Box": cart_pole,
    "Dict": nested_cart_pole,
    "Tuple": partial(gym.make, "Blackjack-v1", max_episode_steps=2),  # many episodes have a single step
    "Discrete": partial(gym.make, "FrozenLake-v1", max_episode_steps=6),  # many end where they began
}


def part(batch, index):
    return tree_map(lambda array: np.array(array[index]), batch)


class Game:
    """Plays a vector into a bank, and notes each environment's real actions and resets in `scripts`."""

    def __init__(self, vector, mode, seed=SEED, **options):
        self.vector, self.mode, self.rng = vector, mode, np.random.default_rng(0)
        self.bank = Bank.for_env(vector, 10_000, fields={"env": spaces.Discrete(N_ENVS)}, **options)
        self.obs, _ = vector.reset(seed=seed)
        self.scripts = [[] for _ in range(N_ENVS)]
        self.ended = np.zeros(N_ENVS, bool)  # in the last step, with no reset by the caller since

    def reset(self, mask=None):
        self.obs, _ = self.vector.reset(options=None if mask is None else {"reset_mask": mask})
        for env in range(N_ENVS) if mask is None else np.flatnonzero(mask):
            self.scripts[env].append(RESET)
            self.ended[env] = False

    def step(self):
        if self.mode == DISABLED and self.ended.any():
            self.reset(self.ended.copy())
        action = self.rng.integers(self.vector.single_action_space.n, size=N_ENVS)
        next_obs, reward, terminated, truncated, info = self.vector.step(action)
        self.bank.add(self.obs, action, reward, next_obs, terminated, truncated, info, env=np.arange(N_ENVS))
        for env, script in enumerate(self.scripts):
            script.append(RESET if self.mode == NEXT_STEP and self.ended[env] else int(action[env]))
            if self.mode == SAME_STEP and (terminated[env] or truncated[env]):
                script.append(RESET)
        self.obs, self.ended = next_obs, terminated | truncated

    def play(self, steps):
        for _ in range(steps):
            self.step()
        return self

    def play_to_an_end(self):
        self.step()
        while not self.ended.any():
            self.step()


def played_alone(env, script, seed):
    """The episodes of a script, each a list of transitions."""
    obs, _ = env.reset(seed=seed)
    episodes = [[]]
    for action in script:
        if action == RESET:
            obs, _ = env.reset()
            if episodes[-1]:
                episodes[-1][-1]["truncated"] |= not episodes[-1][-1]["terminated"]
                episodes.append([])
            continue
        next_obs, reward, terminated, truncated, _ = env.step(action)
        step = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs}
        episodes[-1].append(step | {"terminated": terminated, "truncated": truncated})
        obs = next_obs
    env.close()
    return [episode for episode in episodes if episode]


def windows(episodes, n_steps):
    for episode in episodes:
        for start, first in enumerate(episode):
            window = episode[start : start + n_steps]
            yield window[-1] | {
                "obs": first["obs"],
                "action": first["action"],
                "reward": sum(GAMMA**i * step["reward"] for i, step in enumerate(window)),
                "discount": 0 if window[-1]["terminated"] else GAMMA ** len(window),
            }


def assert_holds(bank, alone):
    """`alone` has the episodes of each environment."""
    lasts = [episode[-1] for episodes in alone for episode in episodes]
    assert any(step["terminated"] for step in lasts)
    assert any(step["truncated"] and not step["terminated"] for step in lasts)

    owners = bank.get(bank.ids).fields["env"]
    for env, episodes in enumerate(alone):
        for n_steps in 1, 3:
            batch = bank.get(bank.ids[owners == env], n_steps=n_steps, gamma=GAMMA)
            wanted = tree_map(lambda *values: np.stack(values), *windows(episodes, n_steps))
            tree_map(np.testing.assert_array_equal, {name: getattr(batch, name) for name in wanted}, wanted)
        whole = [len(steps) for steps in episodes if steps[-1]["terminated"] or steps[-1]["truncated"]]
        assert [len(episode) for episode in bank.episodes if episode.fields["env"][0] == env] == whole


def assert_same_as_alone(game, make_env):
    game.vector.close()
    scripts = enumerate(game.scripts)
    assert_holds(game.bank, [played_alone(make_env(), script, SEED + env) for env, script in scripts])


def play_with_resets(game, masks=True):
    """Reset just after an episode's end and in mid-episode: all the environments, and then only some."""
    for some in [False, True] if masks else [False]:
        game.play_to_an_end()
        game.reset(game.ended.copy() if some else None)
        game.play(3)
        assert not game.ended.any()
        game.reset(np.array([True, False, True]) if some else None)
        game.play(40)
    return game


@modes
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("cls", [SyncVectorEnv, AsyncVectorEnv])
def test_gymnasium_vectors(cls, task, mode):
    vector = cls([TASKS[task]] * N_ENVS, autoreset_mode=mode)
    assert_same_as_alone(Game(vector, mode).play(60), TASKS[task])


@modes
@pytest.mark.parametrize("task", ["Box", "Dict"])
def test_the_callers_own_resets(task, mode):
    vector = SyncVectorEnv([TASKS[task]] * N_ENVS, autoreset_mode=mode)
    assert_same_as_alone(play_with_resets(Game(vector, mode)), TASKS[task])


def test_vectors_of_one_environment_class_keep_their_own_modes():
    vectors = [SyncVectorEnv([cart_pole] * N_ENVS, autoreset_mode=mode) for mode in MODES]
    for vector, mode in zip(vectors, MODES, strict=True):
        assert_same_as_alone(Game(vector, mode).play(60), cart_pole)


@modes
def test_the_mode_is_read_through_a_wrapper(mode):
    vector = wrappers.vector.ClipReward(
        SyncVectorEnv([cart_pole] * N_ENVS, autoreset_mode=mode), max_reward=2
    )
    assert_same_as_alone(Game(vector, mode).play(60), cart_pole)


def test_an_n_step_return_never_takes_in_the_reset_step():
    # The wrapper pays for the reset step too, where the vector gives 0.
    vector = SyncVectorEnv([cart_pole] * N_ENVS)
    vector = wrappers.vector.TransformReward(vector, lambda reward: np.where(reward == 0, 1000, reward))
    game = Game(vector, NEXT_STEP).play(60)
    assert set(game.bank.sample(2000, n_steps=3, gamma=1).reward) == {1, 2, 3}
    assert_same_as_alone(game, cart_pole)


class CartPoleFrom(gym.Wrapper):
    """CartPole with given first states. The native vector draws them all from one generator."""

    def __init__(self, states):
        super().__init__(cart_pole())
        self.states = iter(states)

    def reset(self, *, seed=None):
        _, info = self.env.reset()
        self.unwrapped.state = next(self.states)
        return self.unwrapped.state.astype(np.float32), info


class KeepStarts(gym.vector.VectorWrapper):
    def __init__(self, vector):
        super().__init__(vector)
        self.starts = [[] for _ in range(N_ENVS)]

    def keep(self, envs):
        for env in envs:
            self.starts[env].append(self.unwrapped.state[:, env].copy())

    def reset(self, **arguments):
        result = self.env.reset(**arguments)
        self.keep(range(N_ENVS))
        return result

    def step(self, action):
        resetting = np.flatnonzero(self.unwrapped.prev_done)
        result = self.env.step(action)
        self.keep(resetting)
        return result


def test_cart_poles_native_vector():
    vector = gym.make_vec("CartPole-v1", N_ENVS, "vector_entry_point", max_episode_steps=16)
    game = play_with_resets(Game(KeepStarts(vector), NEXT_STEP), masks=False)
    pairs = zip(game.vector.starts, game.scripts, strict=True)
    assert_holds(game.bank, [played_alone(CartPoleFrom(starts), script, None) for starts, script in pairs])


class Alone:
    """A vector of one as an environment. It is reset at each episode's end, so it never resets itself."""

    def __init__(self, vector):
        self.vector, self.close = vector, vector.close

    def reset(self, *, seed=None):
        obs, info = self.vector.reset(seed=seed)
        return part(obs, 0), info

    def step(self, action):
        *results, info = self.vector.step(np.array([action]))
        return *part(results, 0), info


def breakout(n_envs, mode=NEXT_STEP):
    short_episodes = {"episodic_life": True, "max_num_frames_per_episode": 130}
    return AtariVectorEnv("breakout", n_envs, num_threads=1, autoreset_mode=mode, **short_episodes)


def test_ale_vectors_in_both_of_their_modes():
    # Both exist at once, since ale-py writes the mode into a `metadata` that all its vectors share.
    vectors = {mode: breakout(N_ENVS, mode) for mode in (NEXT_STEP, SAME_STEP)}
    for mode, vector in vectors.items():
        assert_same_as_alone(play_with_resets(Game(vector, mode)), lambda: Alone(breakout(1)))


@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize(
    ("name", "time_limit", "options"),
    [
        ("Breakout-v5", 180, {"autoreset": "next_step"}),
        ("CartPole-v1", 16, {"autoreset": "next_step"}),
        ("CartPole-v1", 16, {}),
    ],
)
def test_envpool(name, time_limit, options):
    import envpool  # here, since the other tests also run on a Python that it does not support

    make = partial(envpool.make_gymnasium, name, num_threads=1, max_episode_steps=time_limit)
    game = Game(make(num_envs=N_ENVS, seed=SEED), NEXT_STEP, seed=None, **options).play(200)
    alone = [Alone(make(num_envs=1, seed=SEED + env)) for env in range(N_ENVS)]
    assert_holds(game.bank, [played_alone(*pair, None) for pair in zip(alone, game.scripts, strict=True)])
