"""All of `Bank` works with only the packages that `pip install .` brings, and the rest names its extra.

The test runs this file as a script, in a process where nothing else can be imported. So does cibuildwheel.
"""

import importlib
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

DEPENDENCIES = {"gymnasium", "numpy", "safetensors", "tqdm", "typing_extensions", "zstandard"}
PACKAGES = {"replaybank", *DEPENDENCIES, "cloudpickle", "farama_notifications"}
MODULES_BY_EXTRA = {
    "sb3": "agent algorithms.dqn buffers.replay envs.atari envs.factory envs.vector envs.workers",
    "torch": "adapters.torch",
    **{name: f"adapters.{name}" for name in ("jax", "minari", "mlpro", "tianshou", "torchrl")},
}


class OnlyLight:
    """One of Python's finders, to which all other packages are missing."""

    def __init__(self, finder):
        self._finder = finder

    def __getattr__(self, name):
        return getattr(self._finder, name)

    def find_spec(self, name, path=None, target=None):
        package = name.partition(".")[0]
        is_standard = package in sys.stdlib_module_names or package.startswith("_sysconfigdata")
        return self._finder.find_spec(name, path, target) if is_standard or package in PACKAGES else None


def assert_names_extra(extra, call):
    try:
        call()
    except ModuleNotFoundError as error:
        assert f"replaybank[{extra}]" in str(error), (call, error)
    else:
        raise AssertionError(f"{call} needs no extra")


def use_what_needs_an_extra():
    import gymnasium as gym

    import replaybank

    for name in replaybank.__all__:
        getattr(replaybank, name)
    for extra, modules in (("sb3", replaybank._SB3_MODULES), ("contrib", replaybank._CONTRIB_MODULES)):
        for name in (name for names in modules.values() for name in names):
            assert_names_extra(extra, partial(getattr, replaybank, name))
    for extra, modules in MODULES_BY_EXTRA.items():
        for module in modules.split():
            assert_names_extra(extra, partial(importlib.import_module, f"replaybank.{module}"))
    bank = replaybank.Bank(1, gym.spaces.Discrete(2), gym.spaces.Discrete(2))
    assert_names_extra("torch", partial(bank.on, "cpu"))
    on_ray = importlib.import_module("replaybank.adapters.ray")
    assert_names_extra("ray", lambda: on_ray.SharedBank(bank))
    assert_names_extra("sb3", lambda: on_ray.Workers)


def use_everything(folder):
    import gymnasium as gym
    import numpy as np
    from numpy.testing import assert_array_equal, assert_equal

    import replaybank

    used = set()

    class Noting(type):
        def __getattribute__(cls, name):
            used.add(name)
            return super().__getattribute__(name)

    class Bank(replaybank.Bank, metaclass=Noting):
        def __getattribute__(self, name):
            used.add(name)
            return super().__getattribute__(name)

    # A flat picture and a noisy one, so that different codecs run.
    image = gym.spaces.Box(0, 255, (32, 32, 3), np.uint8, seed=0)
    env = gym.make("CartPole-v1", max_episode_steps=8)
    space = gym.spaces.Dict(state=env.observation_space, flat=image, noisy=image)

    def observe(state):
        flat = np.zeros(image.shape, np.uint8)
        flat[int(16 + 100 * state[2]) % 32] = 255
        return {"state": state, "flat": flat, "noisy": image.sample() // 16}

    env = gym.wrappers.TransformObservation(env, observe, space)
    fields = {"step": gym.spaces.Discrete(100)}
    bank = Bank.for_env(env, 40, fields=fields, prioritized=True, seed=0)
    seen, (obs, _) = [], env.reset(seed=0)
    for step in range(48):
        next_obs, reward, terminated, truncated, info = env.step(step % 2)
        bank.add(obs, step % 2, reward, next_obs, terminated, truncated, info, step=step)
        seen.append(obs)
        obs = env.reset()[0] if terminated or truncated else next_obs
    played = {key: np.stack([obs[key] for obs in seen]) for key in space}

    def check(batch):
        real = batch.id >= 0
        for key, array in batch.obs.items():
            assert_array_equal(array[real], played[key][batch.id[real]])

    assert (bank.observation_space, bank.action_space, bank.fields) == (space, env.action_space, fields)
    assert (len(bank), bank.capacity, bank.n_envs, bank.ids.tolist()) == (40, 40, None, list(range(8, 48)))
    assert "40 transitions" in repr(bank) and bank.nbytes > 0
    bank.threads = 2
    assert bank.threads == 2

    check(bank.get(bank.ids))
    check(bank.sample(64, n_steps=3))
    check(bank.sample_sequences(4, 12, cross_episodes=True))
    check(next(bank.batches(8)))
    check(next(bank.batches(8, length=4)))
    assert [episode.total_reward for episode in bank.episodes] == [8] * 5
    assert_array_equal(bank.episodes[0].obs["noisy"][:-1], played["noisy"][8:16])

    bank.update([9], step=[99])
    bank.update_priorities(bank.ids, bank.ids == 9)
    assert set(bank.sample(8).fields["step"]) == {99}

    bank.save(folder / "saved")
    copies = [Bank.load(folder / "saved"), replaybank.load(folder / "saved")]
    copies.append(pickle.loads(pickle.dumps(copies[-1])))
    for other in copies:
        assert_equal(other.get(other.ids), bank.get(bank.ids))

    assert len(bank.select(lambda episode: episode.id[0] >= 32)) == 16
    assert len(Bank.concatenate([bank, bank])) == 80
    on_disk = bank.copy(directory=folder / "disk")
    assert on_disk.directory == folder / "disk"
    on_disk.flush()
    reader = Bank.open(folder / "disk", readonly=True)
    on_disk.close()
    with Bank.open(folder / "disk") as writer:
        for other in reader, writer:
            assert_equal(other.get(other.ids).obs, bank.get(bank.ids).obs)

    batch, other = bank.get(bank.ids[:8]), bank.copy(capacity=99)
    steps = batch.obs, batch.action, batch.reward, batch.next_obs, batch.terminated, batch.truncated
    other.extend(*steps, **batch.fields)
    recorder, episode = other.recorder(), bank.episodes[0]
    for each in (other, recorder):
        each.add_episode(episode.obs[:], episode.action, episode.reward, terminated=True, **episode.fields)
    ids = other.add_chunk(replaybank.Chunk.from_bytes(recorder.take().to_bytes()))
    assert_equal(other.get(ids).obs, batch.obs)

    training, validation = bank.split(0.4)
    assert len(training) + len(validation) == len(bank.view(len)) == 40
    windows = bank.get_windows(bank.future(validation.sample_windows(4).id), obs=(-8, 0))
    assert_array_equal(windows.obs["noisy"][:, 0], played["noisy"][bank.locate(windows.id)[0]])
    assert bank.sample_windows(2, keys=["noisy"]).obs.keys() == {"noisy"}

    bank.gamma = 0.5
    assert set(bank.sample(64).discount) == {bank.gamma}
    other.add(seen[0], 0, 0, seen[1], False, False, step=0)
    other.end_episode()
    assert len(other.episodes[-1]) == 1

    arrays = Bank.from_arrays(played["state"], np.zeros(48), np.ones(48), episode_ends=[24, 48])
    assert_array_equal(arrays.stats()["obs"].max, played["state"].max(0))
    assert arrays.returns_to_go([0, 47], gamma=1).tolist() == [24, 1]
    whole = {"obs": played["flat"][:3], "action": [0, 1], "reward": [0, 0], "terminated": True}
    labelled = Bank.from_episodes([whole | {"meta": {"seed": 7}}])
    labelled.add_field("label", gym.spaces.Discrete(9), fill=3)
    assert labelled.meta([1]) == [{"seed": 7}] and labelled.get([1]).fields["label"] == [3]
    assert labelled.sample_episodes(1).reward.shape == labelled.get_sequences([0], 2).reward.shape == (1, 2)
    objectives = Bank.from_episodes(
        [whole | {"reward": np.eye(2), "discount": 0.5}], prioritized=True, gamma=1
    )
    assert objectives.sample(1, newest=1).discount.tolist() == [[0, 0]] and objectives.priorities([0]) == 1
    assert objectives.reward_space.shape == (2,) and objectives.returns_to_go([0]).tolist() == [[1, 0.5]]

    unused = [name for name in dir(replaybank.Bank) if not name.startswith("_") and name not in {*used, "on"}]
    assert not unused, f"Add a use of {unused} to this test."


def test_every_member_of_bank_works_in_the_light_install():
    result = subprocess.run([sys.executable, __file__], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "All of it works.\n"), result.stderr


if __name__ == "__main__":
    sys.meta_path[:] = map(OnlyLight, sys.meta_path)
    with TemporaryDirectory() as temporary:
        use_everything(Path(temporary))
    use_what_needs_an_extra()
    print("All of it works.")
