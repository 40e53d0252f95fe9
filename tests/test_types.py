"""What a type checker makes of a user's program."""

import re
from pathlib import Path

import pytest

import replaybank

api = pytest.importorskip("mypy.api")

PROGRAM = """
import gymnasium as gym
import jax
import numpy as np
import torch
from typing_extensions import assert_type

from replaybank import Bank, Batch, Mixture, Sequences, Windows

env = gym.make("CartPole-v1")
bank = Bank.for_env(env, 9, seed=1, gamma=0.9)
assert_type(bank.sample(32).reward, np.ndarray)
assert_type(bank.on("cuda").sample(32).reward.mean(dim=0), torch.Tensor)
assert_type(bank.on("cuda").sample(32).id, np.ndarray)
assert_type(bank.view(len).on(torch.device("cpu")).sample_sequences(2, 3).is_first, torch.Tensor)
assert_type(Mixture([bank.on("cpu")], [1]).sample(32).weight, torch.Tensor)
assert_type(bank.view(len).copy(), Bank)
assert_type(Bank.load("file", seed=0), Bank)
for batch in bank.batches(32, n_steps=3):
    assert_type(batch, Batch[np.ndarray])
assert_type(next(bank.on("cpu").batches(32, length=4)), Sequences[torch.Tensor])
assert_type(next(bank.batches(32, windows={"obs": (0, 1)})), Windows[np.ndarray])


def loss(batch: Batch) -> None: ...


loss(bank.sample(1))
loss(bank.on("cpu").sample(1))
on_jax: jax.Array = bank.on(jax.devices()[0]).sample(32).reward

Bank.for_env(env, 9, sede=1)  # wrong
bank.copy(capacity="all")  # wrong
bank.batches(32, nsteps=3)  # wrong
bank.sample(32).reward.mean(dim=0)  # wrong
"""


def test_mypy_finds_the_mistakes_and_no_others(tmp_path, monkeypatch):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    monkeypatch.setenv("MYPYPATH", str(Path(replaybank.__file__).parents[1]))
    monkeypatch.chdir(Path(__file__).parents[1])  # for the cache that `make lint` has filled
    report, _, _ = api.run([str(program)])
    found = {int(line) for line in re.findall(r"program\.py:(\d+): error", report)}
    assert found == {at for at, line in enumerate(PROGRAM.splitlines(), 1) if "# wrong" in line}, report
