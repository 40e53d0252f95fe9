"""All of `Bank` works with only NumPy, zstandard, safetensors and Gymnasium.

The test runs this file as a script, in a process where nothing else can be imported.
"""

import importlib
import pickle
import subprocess
import sys
from pathlib import Path

LIGHT = {"replaybank", "numpy", "zstandard", "safetensors", "gymnasium"}
THEIR_NEEDS = {"cloudpickle", "farama_notifications", "typing_extensions"}


class OnlyLight:
    @staticmethod
    def find_spec(name, path=None, target=None):
        package = name.partition(".")[0]
        standard = package in sys.stdlib_module_names or package.startswith("_sysconfigdata")
        if not standard and package not in LIGHT | THEIR_NEEDS:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


def can_import(name):
    try:
        importlib.import_module(name)
    except ModuleNotFoundError:
        return False
    return True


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

    unused = [name for name in dir(replaybank.Bank) if not name.startswith("_") and name not in {*used, "on"}]
    assert not unused, f"Add a use of {unused} to this test."


def test_every_member_of_bank_works_in_the_light_install(tmp_path):
    result = subprocess.run([sys.executable, __file__, tmp_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "saved").exists()


if __name__ == "__main__":
    sys.meta_path.insert(0, OnlyLight)
    assert not any(map(can_import, ["torch", "stable_baselines3", "ale_py", "cv2", "filelock", "tqdm"]))
    use_everything(Path(sys.argv[1]))
