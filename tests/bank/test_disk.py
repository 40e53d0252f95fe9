"""Banks on disk: they hold what a bank in memory does, and survive kills, full disks and damage."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer

import replaybank
from replaybank import Bank, CompressedReplayBuffer
from replaybank.buffers.internals import save_folder
from tests.bank import twin
from tests.bank.twin import World
from tests.buffers.saved import GoalPlay
from tests.play import Play, assert_same, assert_same_samples, noise

pytestmark = pytest.mark.skipif(os.name != "posix", reason="a bank on disk needs Linux or macOS")
FIELDS = "latent", "mode"


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


@pytest.mark.parametrize("obs", ["stack", "nested", "vector"])
def test_it_goes_on_across_closing_and_opening(tmp_path, obs):
    world = World(300, 3, "next_step", obs, fields=FIELDS, prioritized=True, directory=tmp_path)
    for steps in (0, 1, 50, 250, 3):
        with world.play(steps).bank as bank:
            if len(bank):
                bank.update(bank.ids[:1], latent=np.ones((1, 80)))
                world.twin.held[0].fields["latent"] = np.ones(80, np.float32)
            twin.assert_holds(bank, world.twin)
        with pytest.raises(ValueError, match="was closed"):
            bank.update([], mode=[])
        world.bank = Bank.open(tmp_path)
        twin.assert_holds(world.bank, world.twin)
    assert world.bank.sample(9).id.tolist() == bank.sample(9).id.tolist()
    twin.assert_episodes(world.bank, world.twin.episodes())


def test_it_can_be_loaded_saved_pickled_and_copied(tmp_path):
    world = World(300, fields=FIELDS, directory=tmp_path / "bank").play(700)
    world.bank.save(tmp_path / "snapshot")
    world.bank.flush()
    others = [
        Bank.load(tmp_path / "snapshot"),
        replaybank.load(tmp_path / "bank"),
        pickle.loads(pickle.dumps(world.bank)),
    ]
    with world.bank.copy(directory=tmp_path / "copy"):
        world.bank.close()
    shutil.rmtree(tmp_path / "bank")
    for bank in others:
        assert bank.directory is None
        twin.assert_holds(bank, world.twin)
    twin.assert_episodes(Bank.open(tmp_path / "copy"), world.twin.episodes(), ids=False)


def test_files_are_written_once_and_deleted_and_memory_stays_small(tmp_path):
    space, rng, sizes, seen = spaces.Box(0, 255, (64, 64), np.uint8), np.random.default_rng(0), [], {}
    latent = {"latent": spaces.Box(0, 1, (256,))}
    bank, obs = (
        Bank(2000, space, spaces.Discrete(2), fields=latent, directory=tmp_path),
        noise(rng, (64, 64), "u1"),
    )
    descriptors = len(os.listdir("/dev/fd"))
    for step in range(7000):
        last, obs = obs, noise(rng, (64, 64), "u1")
        bank.add(last, 0, 0, obs, False, False, latent=rng.random(256, np.float32))
        if step % 250 == 0:
            bank.sample(64)
            sizes.append(size_of(tmp_path))
            for path in tmp_path.glob("*.piece"):
                assert seen.setdefault(path, path.stat().st_mtime_ns) == path.stat().st_mtime_ns
    assert 2000 * 5120 < max(sizes) < 1.5 * 2000 * 5120
    assert bank.nbytes < 0.15 * max(sizes) and len(os.listdir("/dev/fd")) <= descriptors


def test_a_reader_follows_each_flush_and_cannot_write(tmp_path):
    world = World(100, 2, "next_step", fields=FIELDS, prioritized=True, directory=tmp_path)
    reader = Bank.open(tmp_path, readonly=True)
    for steps in (0, 20, 300):
        world.play(steps).bank.flush()
        twin.assert_holds(reader, world.twin)
        twin.assert_holds(pickle.loads(pickle.dumps(reader)), world.twin)
    assert len(pickle.dumps(reader)) < 1000
    arguments, fields, _ = world.step()
    for change in (
        lambda: reader.add(*arguments, **fields),
        lambda: reader.update(reader.ids[:1], mode=[1]),
        lambda: reader.update_priorities(reader.ids[:1], [1]),
    ):
        with pytest.raises(ValueError, match="read-only"):
            change()


WRITER = """
import itertools, sys, numpy as np
from gymnasium import spaces
from replaybank import Bank

picture = lambda n: np.random.default_rng(n).integers(0, 4, (32, 32), np.uint8)
space, fields = spaces.Box(0, 255, (32, 32), np.uint8), {"latent": spaces.Box(0, np.inf, (3000,))}
bank = Bank(700, space, spaces.Discrete(5), fields=fields, directory=sys.argv[1])
for step in itertools.count():
    bank.add(picture(step), step % 5, step, picture(step + 1), False, False, latent=np.full(3000, step, "f4"))
    ids = bank.ids[-40:]
    bank.update(ids, latent=np.broadcast_to(np.float32(ids + step % 4 / 4)[:, None], (len(ids), 3000)))
    if step % 97 == 0:
        bank.flush()
        print(step, flush=True)
"""


def assert_whole(batch):
    pictures = [np.random.default_rng(n).integers(0, 4, (32, 32), np.uint8) for n in batch.id]
    assert_same(batch.obs, np.stack(pictures))
    assert (batch.reward == batch.id).all() and (batch.action == batch.id % 5).all()
    assert (batch.fields["latent"].astype(int) == batch.id[:, None]).all()


def test_it_can_be_read_while_it_is_written_and_opens_after_a_kill_at_any_moment(tmp_path):
    folder = tmp_path / "bank"
    with subprocess.Popen([sys.executable, "-c", WRITER, folder], stdout=subprocess.PIPE) as writer:
        try:
            writer.stdout.readline()
            reader = Bank.open(folder, readonly=True)
            with pytest.raises(ValueError, match="already has a writer"):
                Bank.open(folder)
            for moment in range(25):
                flushed = int(writer.stdout.readline())
                assert_whole(reader.sample(32))
                time.sleep(moment % 7 / 300)
                # What a kill would leave is what a stopped process has written.
                writer.send_signal(signal.SIGSTOP)
                os.waitpid(writer.pid, os.WUNTRACED)
                shutil.copytree(folder, tmp_path / "left")
                writer.send_signal(signal.SIGCONT)
                with Bank.open(tmp_path / "left") as bank:
                    assert bank.ids[-1] >= flushed and len(bank) == min(bank.ids[-1] + 1, 700)
                    assert_whole(batch := bank.get(bank.ids))
                    assert not np.ptp(batch.fields["latent"], axis=1).any()
                    assert not list((tmp_path / "left").glob(".*"))
                shutil.rmtree(tmp_path / "left")
        finally:
            writer.kill()
    with Bank.open(folder) as bank:
        assert_whole(bank.get(bank.ids))
        assert not list(folder.glob(".*"))


def test_a_half_written_file_is_removed_by_the_next_writer_and_not_by_a_reader(tmp_path):
    World(300, directory=tmp_path).play(50).bank.close()
    (left := tmp_path / ".0123456789abcdef.partial").write_bytes(b"half")
    assert len(Bank.open(tmp_path, readonly=True)) and left.exists()
    with Bank.open(tmp_path):
        assert not left.exists()


@pytest.mark.parametrize("fields", [(), FIELDS])
def test_a_full_disk_loses_nothing_and_the_bank_goes_on(tmp_path, fields):
    resource, world = pytest.importorskip("resource"), World(300, fields=fields, directory=tmp_path).play(100)
    world.bank.flush()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        with pytest.raises(OSError, match="free some space"):
            for _ in range(400):
                arguments, values, real = world.step()
                world.bank.add(*arguments, **values)
                world.record(real)
        twin.assert_holds(world.bank, world.twin)
        with pytest.raises(OSError, match="free some space"):
            world.bank.close()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(Bank.open(tmp_path, readonly=True)) >= 100
    world.bank.add(*arguments, **values)
    world.record(real)
    world.play(300).bank.close()
    twin.assert_holds(Bank.open(tmp_path), world.twin)


def test_any_damaged_or_missing_file_is_named(tmp_path):
    World(300, fields=FIELDS, directory=tmp_path).play(700).bank.close()
    rng = np.random.default_rng(0)
    for path in [*tmp_path.glob("*.piece"), *tmp_path.glob("*.rows"), tmp_path / "bank.manifest"]:
        good = path.read_bytes()
        damaged = [None, b"", good[:-1]]
        for at in rng.integers(len(good), size=20 * (path.suffix != ".rows")):
            damaged.append(good[:at] + bytes([good[at] ^ 4]) + good[at + 1 :])
        for content in damaged:
            path.unlink(missing_ok=True)
            if content is not None:
                path.write_bytes(content)
            with pytest.raises(ValueError, match=path.name):
                bank = Bank.open(tmp_path, readonly=True)
                bank.get(bank.ids)
        path.write_bytes(good)


def test_folders_that_are_not_ours_to_write_are_refused_and_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for call, cause in [
        (lambda: World(9, directory=tmp_path), r"other files, such as 'notes.txt'"),
        (lambda: World(9, directory=tmp_path / "notes.txt"), "is a file"),
        (lambda: Bank.open(tmp_path), "does not hold a bank"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()
    with pytest.raises(FileNotFoundError):
        Bank.open(tmp_path / "absent")
    assert os.listdir(tmp_path) == ["notes.txt"]

    world = World(9, directory=tmp_path / "bank").play(5)
    with pytest.raises(ValueError, match="already holds a bank"):
        World(9, directory=tmp_path / "bank")
    with pytest.raises(ValueError, match="already has a writer"):
        Bank.open(tmp_path / "bank")
    (tmp_path / "bank" / "notes.txt").write_text("mine")
    world.play(600).bank = None  # dropping it flushes it
    twin.assert_holds(Bank.open(tmp_path / "bank"), world.twin)
    assert (tmp_path / "bank" / "notes.txt").exists()


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    with World(99, directory="~/bank").play(7).bank as bank:
        bank.save("~/saved/file")
    assert len(Bank.open("~/bank")) == len(Bank.load("~/bank")) == len(Bank.load("~/saved/file")) == 7
    assert os.listdir(tmp_path) == ["home"]


@pytest.mark.parametrize("directory", [None, "buffer"])
def test_the_buffer_of_a_checkpoint_is_not_opened_for_writing(tmp_path, directory):
    play, folder = Play(), tmp_path / "checkpoint"
    buffer = play.build(CompressedReplayBuffer, 400, directory=directory and tmp_path / directory)
    play.fill(5, buffer)
    save_folder(buffer, folder, [])
    names = os.listdir(folder)
    for open_it in (Bank.open, CompressedReplayBuffer.open):
        with pytest.raises(ValueError, match=r"of a checkpoint.*readonly=True"):
            open_it(folder)
    assert os.listdir(folder) == names and len(Bank.open(folder, readonly=True)) == len(buffer.bank)


def test_it_is_flushed_when_python_exits(tmp_path):
    code = "import sys; from tests.bank.twin import World; w = World(99, directory=sys.argv[1]).play(7)"
    result = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, check=True)
    assert (len(Bank.open(tmp_path)), result.stderr) == (7, b"")


def test_banks_and_buffers_that_outlive_our_modules_exit_quietly(tmp_path):
    code = """if True:
        import os, sys, gymnasium, replaybank
        from replaybank.bank import bank
        from replaybank.buffers import replay
        space = gymnasium.spaces.Discrete(2)
        classes, folders = (replaybank.Bank, replaybank.CompressedReplayBuffer), (None, None, *sys.argv[1:])
        kept = [cls(9, space, space, directory=folder) for cls, folder in zip(2 * classes, folders)]
        os.kept = bank, replay, kept  # so Python empties those modules before it frees the banks
    """
    result = subprocess.run([sys.executable, "-c", code, tmp_path / "a", tmp_path / "b"], capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")


def test_an_sb3_buffer_on_disk_samples_as_sb3s_does_and_goes_on(tmp_path):
    play = Play(n_envs=2, kind="photo")
    ours, theirs = play.build(CompressedReplayBuffer, 400, directory=tmp_path), play.build(ReplayBuffer, 400)
    play.fill(330, ours, theirs)
    assert_same_samples(ours, theirs)
    ours.bank.close()
    with pytest.raises(ValueError, match=r"CompressedReplayBuffer\.open"):
        Bank.open(tmp_path)
    with pytest.raises(ValueError, match="already holds a bank"):
        play.build(CompressedReplayBuffer, 400, directory=tmp_path).add(*Play(n_envs=2).step())
    ours = CompressedReplayBuffer.open(tmp_path, "cpu")
    play.fill(50, ours, theirs)
    assert_same_samples(ours, theirs)
    for buffer in (ours, theirs):
        buffer.reset()
    play.fill(5, ours, theirs)
    del ours, buffer
    assert_same_samples(replaybank.load(tmp_path, "cpu"), theirs)


def test_her_on_disk_keeps_its_episode_records(tmp_path):
    play, cls = GoalPlay(), replaybank.CompressedHerReplayBuffer
    ours = play.build(cls, 30, env=None, directory=tmp_path, copy_info_dict=True)
    play.fill(50, ours)
    ours.bank.close()
    assert_same(cls.open(tmp_path).ep_length, ours.ep_length)


def test_a_saved_model_loads_beside_its_buffers_folder(tmp_path):
    options = {
        "replay_buffer_class": CompressedReplayBuffer,
        "replay_buffer_kwargs": {"directory": tmp_path / "b"},
    }
    model = DQN("MlpPolicy", "CartPole-v1", buffer_size=99, **options).learn(20)
    model.save(tmp_path / "model")
    assert DQN.load(tmp_path / "model").replay_buffer.size() == 0
