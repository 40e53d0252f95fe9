"""What a replay buffer saves, and how it is checked and rebuilt."""

from typing import Any

import torch as th
from gymnasium import spaces

from replaybank import _saved
from replaybank._arguments import fraction
from replaybank.buffers import checks
from replaybank.buffers.observations import Observations
from replaybank.buffers.saving import Saveable
from replaybank.buffers.spaces import space_from_state, space_state
from replaybank.sampling.priorities import Priorities
from replaybank.storage.plain import restore_rows

COLUMNS = ("actions", "rewards", "dones", "timeouts")
_OPTIONS = {
    "optimize_memory_usage": bool,
    "handle_timeout_termination": bool,
    "normalize_images": bool,
    "compression_method": str,
    "output_dtype": str,
    "n_steps": int,
    "gamma": float,
    "prioritized": bool,
    "alpha": float,
    "beta": float,
}


class ReplayState(Saveable):
    """The saving half of `CompressedReplayBuffer`, whose attributes these are."""

    KIND = "replay"
    observation_space: spaces.Space
    action_space: spaces.Space
    buffer_size: int
    n_envs: int
    _stored: Observations
    _priorities: Priorities | None
    _initial_beta: float
    _chained: bool

    def _state(self) -> _saved.State:
        count = self._stored.stores[0].count
        return {
            "rows": self.buffer_size,
            "n_envs": self.n_envs,
            "count": count,
            "observation_space": space_state(self.observation_space),
            "action_space": space_state(self.action_space),
            "options": {name: kind(getattr(self, name)) for name, kind in _OPTIONS.items()},
            "initial_beta": self._initial_beta,
            "chained": self._chained,
            "observations": self._stored.state(),
            "priorities": self._priorities and self._priorities.state(),
        } | {name: getattr(self, name)[:count] for name in COLUMNS}

    def _rebuild(self, state: _saved.State, arguments: dict[str, Any]) -> None:
        """Run our own `__init__`: that of a user's subclass may take other arguments."""
        ours = next(cls for cls in type(self).__mro__ if "_refuse_conflicts" in vars(cls))
        ours.__init__(self, **arguments)  # type: ignore[misc]

    def _restore(self, state: _saved.State, device: th.device) -> None:
        n_envs = _saved.integer(state, "n_envs", 1, checks.MAX_ENVS)
        rows = _saved.integer(state, "rows", 1, checks.MAX_TRANSITIONS // n_envs)
        count = _saved.integer(state, "count", 0, (1 << 61) // n_envs)
        _saved.array(
            state, "rewards", "float32", min(count, rows), n_envs
        )  # before anything is built to size
        action_space = space_from_state(_saved.field(state, "action_space", dict))
        nested = isinstance(action_space, spaces.MultiBinary) and len(action_space.shape) != 1
        flat = isinstance(action_space, spaces.Box | spaces.Discrete) or len(action_space.shape or ()) > 0
        _saved.expect(flat and not nested, "its action space is not one that SB3 stores")
        options = _saved.field(state, "options", dict)
        arguments = {name: _saved.field(options, name, kind) for name, kind in _OPTIONS.items()}
        arguments["observation_space"] = space_from_state(_saved.field(state, "observation_space", dict))
        sizes = {"buffer_size": rows * n_envs, "n_envs": n_envs}
        self._rebuild(state, arguments | sizes | {"action_space": action_space, "device": device})

        self.pos, self.full = count % rows, count >= rows
        self._initial_beta = fraction("initial_beta", _saved.field(state, "initial_beta", float))
        self._chained = _saved.field(state, "chained", bool)
        self._stored.restore(state, count)
        for name in COLUMNS:
            setattr(self, name, restore_rows(state, name, getattr(self, name), count))
        if self._priorities:
            self._priorities.restore(_saved.field(state, "priorities", dict), count * n_envs)
