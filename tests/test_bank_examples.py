"""The examples that train from a `Bank`, each for a few steps on its real environment."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from replaybank import Bank

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(autouse=True)
def no_display(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")


def run(name, flags):
    return runpy.run_path(str(EXAMPLES / name))["main"](flags.split())


@pytest.fixture
def calls(monkeypatch):
    """`calls(name)` gives a list that collects the arguments and result of each call of that method."""

    def watch(name):
        method, found = getattr(Bank, name), []

        def watched(bank, *args, **options):
            found.append((args, options, method(bank, *args, **options)))
            return found[-1][-1]

        monkeypatch.setattr(Bank, name, watched)
        return found

    return watch


def test_dqn_trains_on_atari_and_never_imports_sb3(tmp_path):
    script = """if True:
        import runpy, sys
        flags = "--n-envs 2 --steps 200 --learning-starts 100".split()
        bank, losses = runpy.run_path(sys.argv[1])["main"](flags)
        assert not [name for name in sys.modules if name.startswith(("stable_baselines3", "sb3_"))]
        bank.save("bank")
        print(*losses)
    """
    command = [sys.executable, "-c", script, EXAMPLES / "bank_dqn.py"]
    losses = np.array(subprocess.check_output(command, cwd=tmp_path, text=True).split(), float)
    assert len(losses) == 51 and np.median(losses[-20:]) < losses[0] / 2

    bank = Bank.load(tmp_path / "bank")
    held = bank.get(bank.ids)
    assert held.obs.shape == (200, 4, 84, 84) and set(held.action) == set(range(6))
    assert_array_equal(held.obs[:, 1:], held.next_obs[:, :-1])
    assert len(np.unique(held.obs[:, -1].sum((1, 2)))) > 10


def test_dqn_stores_no_reset_step_of_a_pixel_task():
    bank, losses = run("bank_dqn.py", "--env FrozenLake-v1 --n-envs 2 --steps 100 --learning-starts 92")
    held = bank.get(bank.ids)
    ended = held.terminated | held.truncated
    assert len(losses) == 5 and ended.sum() >= 4 and len(bank) <= 100 - ended.sum() + 2
    last_frames = {obs[-1].tobytes() for obs in held.next_obs[held.terminated]}
    assert last_frames.isdisjoint(obs[-1].tobytes() for obs in held.obs)


def test_the_world_model_learns_and_writes_its_latents_back(calls):
    drawn, written = calls("sample_sequences"), calls("update")
    bank, losses = run("bank_world_model.py", "--updates 5 --learning-starts 150")
    assert losses[-1] < 0.8 * losses[0]

    batch, latents = drawn[-1][-1], written[-1][1]["latent"].detach().numpy()
    assert batch.obs.shape == (16, 65, 64, 64, 3) and batch.is_first[:, 1:].any(1).all()
    # Sequences overlap, so a step may get a latent from several of them. It keeps the last.
    wanted = dict(zip(batch.id[:, 1:].ravel(), latents.reshape(16 * 64, -1), strict=True))
    del wanted[-1]
    assert_array_equal(bank.get(list(wanted)).fields["latent"], list(wanted.values()))
    assert not np.allclose(
        latents[~batch.is_last[:, 1:]], batch.fields["latent"][:, 1:][~batch.is_last[:, 1:]]
    )


def test_the_world_model_starts_from_the_stored_latent():
    example = runpy.run_path(str(EXAMPLES / "bank_world_model.py"))
    bank, _ = example["main"](["--updates=0", "--learning-starts=1", "--capacity=8"])
    model = example["WorldModel"](2)
    frozen = example["torch"].optim.SGD(model.parameters(), 0)

    def second_latent(first):
        # The bank holds eight steps and a closing one, so there is just one sequence of nine.
        bank.update(bank.ids[:1], latent=np.full((1, example["LATENT"]), first))
        example["train"](model, frozen, bank, 1, 9)
        return bank.get(bank.ids[1:2]).fields["latent"]

    assert_array_equal(second_latent(1), second_latent(1))
    assert np.abs(second_latent(1) - second_latent(-1)).mean() > 0.1


def test_drq_learns_from_three_step_returns_of_stacked_colour_frames(calls):
    drawn = calls("sample")
    bank, losses = run("bank_drq.py", "--steps 90 --learning-starts 60 --gamma 0.5")
    assert len(losses) == 31 and np.mean(losses[-5:]) < np.mean(losses[:5]) / 2

    batch, (episode,) = drawn[-1][-1], bank.episodes
    inside = batch.id <= len(episode) - 3
    steps = batch.id[inside]
    assert batch.obs.shape == (64, 3, 32, 32, 3) and len(steps) > 10
    assert_array_equal(batch.next_obs[inside], episode.obs[steps + 3])
    assert_allclose(batch.reward[inside], sum(0.5**i * episode.reward[steps + i] for i in range(3)), 1e-5)


def test_the_jax_dqn_learns_and_sets_priorities(calls):
    updates = calls("update_priorities")
    bank, losses = run("bank_jax_dqn.py", "--steps 160 --learning-starts 100")
    assert len(losses) == len(updates) == 61 and np.mean(losses[-10:]) < np.mean(losses[:10]) / 2
    assert len(bank) == 160 and len(np.unique(bank.sample(256).weight)) > 10


def test_three_actor_processes_feed_one_learner():
    flags = ["--env", "ALE/Breakout-v5", "--steps", "1024", "--chunk-steps", "64", "--learning-starts", "960"]
    lines = subprocess.check_output(
        [sys.executable, EXAMPLES / "bank_actors.py", *flags], text=True
    ).splitlines()
    assert len(lines) > 1 and lines[-1] == f"1,024 transitions, {len(lines) - 1} whole episodes, 8 updates"


def test_cloning_improves_on_the_validation_split():
    accuracies = run("bank_cloning.py", "--episodes 20 --updates 200")
    assert accuracies[-1] > accuracies[0] + 0.05


def test_hindsight_goals_teach_the_way_to_more_squares():
    reached = run("bank_goals.py", "--steps 1000 --updates 400")
    assert reached[-1] > reached[0] + 3


def test_agents_share_a_network_and_learn_from_joint_steps(calls):
    drawn = calls("sample")
    flags = "--steps 300 --learning-starts 200 --update-every 1 --eval-episodes 1"
    bank, losses = run("bank_agents.py", flags)
    assert len(losses) == 101 and np.mean(losses[-10:]) < np.mean(losses[:10]) / 4
    assert [len(episode) for episode in bank.episodes] == [25] * 12

    batch = drawn[-1][-1]
    assert batch.reward.shape == (128, 3) and batch.fields["alive"].all()
    assert_allclose(batch.discount[batch.id % 25 < 23], 0.9**3, 1e-6)
