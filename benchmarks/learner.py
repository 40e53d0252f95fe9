"""Whether our threads slow a learner on the same cores: `python -m benchmarks.learner`.

The learner is DQN's usual network and loss, on torch's default threads. Its loop adds four steps, samples,
and takes a gradient step. With a `DataLoader`, two workers sample. A figure is the time of the whole loop
with the default `threads`, divided by that with `threads=1`. The two take turns.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice
from typing import Any

import torch
from stable_baselines3.dqn.policies import CnnPolicy
from torch.utils.data import DataLoader

from benchmarks import streams
from benchmarks.measure import alternate, begin, table
from benchmarks.writers import new_bank, steps_of
from replaybank import Bank
from replaybank.adapters.torch import Transitions

STEPS = 3000


def learn(policy: CnnPolicy, batch: Any) -> None:
    obs, action, reward, next_obs = map(torch.as_tensor, batch[:4])
    with torch.no_grad():
        wanted = reward + torch.as_tensor(batch.discount) * policy.q_net_target(next_obs).amax(1)
    policy.optimizer.zero_grad()
    torch.nn.functional.smooth_l1_loss(policy.q_net(obs).gather(1, action[:, None])[:, 0], wanted).backward()
    policy.optimizer.step()


def online(bank: Bank, steps: Iterator[Any], size: int) -> Any:
    for step in islice(steps, 4):
        bank.add(*step)
    return bank.sample(size)


def loops(name: str, size: int) -> list[Any]:
    is_scene = name in streams.SCENES
    stream = streams.load(name, streams.SCENE_STEPS if is_scene else 30_000)
    stack = 3 if is_scene else streams.STACK
    shapes = stream.stacked_spaces(stack)
    policy = CnnPolicy(*shapes, lambda _: 1e-4)
    played = list(islice(steps_of(stream, 1, stack), STEPS))
    banks = [new_bank(shapes, STEPS, threads=threads) for threads in (None, 1)]
    for bank in banks:
        for step in played:
            bank.add(*step)

    def ratio(samplers: list[Callable[[], Any]]) -> list[float]:
        calls = {str(n): lambda each=each: learn(policy, each()) for n, each in enumerate(samplers)}
        default, single = alternate(calls, rounds=9, seconds=0.1).values()
        return [default / 1e3, default / single]

    row = [name, size, *ratio([partial(online, bank, cycle(played), size) for bank in banks])]
    options = {"shuffle": True, "drop_last": True, "num_workers": 2, "persistent_workers": True}
    loaders = [DataLoader(Transitions(x), size, collate_fn=Transitions.collate, **options) for x in banks]
    return row + ratio([(batch for _ in cycle([0]) for batch in each).__next__ for each in loaders])


def main() -> None:
    threads = torch.get_num_threads()
    begin()
    torch.set_num_threads(threads)
    rows = [loops(name, size) for name in ("MsPacman", "Coinrun") for size in (32, 256)]
    table(["play", "batch", "loop, ms", "÷ threads=1", "with a DataLoader, ms", "÷ threads=1"], rows)


if __name__ == "__main__":
    main()
