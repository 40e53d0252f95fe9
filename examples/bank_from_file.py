"""From a data set's file to a trained policy: `python examples/bank_from_file.py pusht.zarr --keys state`.

It clones chunks of continuous actions from the observation's vectors, normalized by the training split's
statistics. With no file, it first writes demonstrations of reaching a goal, laid out as robomimic's are.
It needs the `datasets` and `torch` extras.
"""

import argparse

import h5py
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from replaybank import datasets
from replaybank.adapters.torch import Transitions

HISTORY = (-1, 0)
CHUNK = 4


def write_demonstrations(path):
    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for number in range(60):
            start, goal = rng.uniform(0, 500, (2, 2))
            positions = goal + (start - goal) * 0.9 ** np.arange(30)[:, None]
            demo = file.create_group(f"data/demo_{number}")
            demo["obs/position"] = positions
            demo["obs/goal"] = np.tile(goal, (30, 1))
            demo["actions"] = 0.1 * (goal - positions)
    return path


def vectors(nested, stats):
    """Each array of an observation, with its statistics. Images have none, and are left out."""
    if isinstance(stats, dict):
        return [pair for key in stats for pair in vectors(nested[key], stats[key])]
    return [] if stats is None else [(nested, stats)]


def normalized(values, stats):
    return ((values - torch.tensor(stats.mean)) / torch.tensor(stats.std).clamp(min=1e-6)).float()


def loss_of(policy, windows, stats):
    inputs = torch.cat([normalized(*pair).flatten(1) for pair in vectors(windows.obs, stats["obs"])], 1)
    wanted = normalized(windows.action, stats["action"])
    errors = (policy(inputs).view_as(wanted) - wanted) ** 2
    return errors[windows.action_mask].mean()  # Past an episode's end, the chunk is padding.


def loader(view, shuffle):
    dataset = Transitions(view, windows={"obs": HISTORY, "action": range(CHUNK)})
    return DataLoader(dataset, 64, shuffle=shuffle, collate_fn=dataset.collate)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?")
    parser.add_argument("--keys", nargs="+", help="the entries of the observation to learn from")
    parser.add_argument("--epochs", type=int, default=20)
    args = parser.parse_args(argv)
    torch.manual_seed(0)

    bank = datasets.read(args.file or write_demonstrations("reach.hdf5"), keys=args.keys)
    training, validation = bank.split(0.1, seed=0)
    stats = training.stats()
    training_batches = loader(training, shuffle=True)
    validation_batches = loader(validation, shuffle=False)

    outputs = CHUNK * int(np.prod(bank.action_space.shape))
    policy = nn.Sequential(nn.LazyLinear(256), nn.ReLU(), nn.Linear(256, outputs))

    @torch.no_grad()
    def validate():
        return np.mean([loss_of(policy, windows, stats).item() for windows in validation_batches])

    losses = [validate()]
    optimizer = torch.optim.Adam(policy.parameters(), 1e-3)
    for epoch in range(args.epochs):
        for windows in training_batches:
            optimizer.zero_grad()
            loss_of(policy, windows, stats).backward()
            optimizer.step()
        losses.append(validate())
        print(f"epoch {epoch + 1}: validation loss {losses[-1]:.4f}, from {losses[0]:.4f}")
    torch.save({"policy": policy.state_dict(), "stats": stats}, "policy.pt")
    return losses


if __name__ == "__main__":
    main()
