"""What a run is asked to do, and which requests make no sense. It imports nothing heavy."""

from dataclasses import dataclass, fields, replace
from typing import Any

ALGORITHMS = ("dqn", "qrdqn", "ppo", "sac")
BACKENDS = ("ale", "envpool", "sb3")
MOST_WORKERS = 4096
_CHOICES = {"algo": ALGORITHMS, "backend": BACKENDS}
_RANGES = {
    "steps": (1, 10**12),
    "buffer_size": (1, 1 << 31),
    "n_envs": (1, 1024),
    "n_steps": (1, 1 << 16),
    "seed": (0, (1 << 31) - 1),
    "checkpoint_every": (1, 10**12),
    "eval_episodes": (0, 10**6),
    "workers": (0, MOST_WORKERS),
}
# The others decide what the model and the buffer are.
_FREE_ON_RESUME = ("steps", "device", "checkpoint_every", "eval_episodes", "workers", "storage_device")


def _flag(name: str) -> str:
    return "ENV_ID" if name == "env_id" else "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Settings:
    """One field for each option of `replaybank train`. None is "not given", or "does not apply".

    These are stored in run folders, so a new field needs a default that means what older runs did.
    """

    env_id: str | None = None
    algo: str | None = None
    steps: int | None = None
    buffer_size: int | None = None
    n_envs: int | None = None
    n_steps: int | None = None
    prioritized: bool | None = None
    backend: str | None = None
    seed: int | None = None
    device: str | None = None
    checkpoint_every: int | None = None
    eval_episodes: int | None = None
    workers: int | None = None
    storage_device: str | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            if not isinstance(value := getattr(self, field.name), field.type):  # type: ignore[arg-type]
                raise ValueError(f"{_flag(field.name)} cannot be {value!r}.")
        given = self.given()
        for name, choices in _CHOICES.items():
            if given.get(name, choices[0]) not in choices:
                raise ValueError(f"{_flag(name)} must be one of {', '.join(choices)}, not {given[name]!r}.")
        for name, (low, high) in _RANGES.items():
            if not low <= given.get(name, low) <= high:
                raise ValueError(f"{_flag(name)} must be from {low} to {high:,}, not {given[name]}.")
        replay_options = [_flag(name) for name in ("buffer_size", "n_steps", "prioritized") if name in given]
        replay_options += ["--workers"] if self.workers else []
        if self.algo == "ppo" and replay_options:
            raise ValueError(
                f"PPO has no replay buffer, so it cannot take {' or '.join(replay_options)}. "
                "Leave that out, or use --algo dqn, qrdqn or sac."
            )
        if self.buffer_size is not None and self.buffer_size < (
            least := (self.n_envs or 1) * (self.n_steps or 1)
        ):
            raise ValueError(
                f"--buffer-size {self.buffer_size} cannot hold --n-steps steps of each of --n-envs "
                f"environments. Make it at least {least}."
            )

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def with_defaults(self, **defaults: Any) -> "Settings":
        return Settings(**defaults | self.given())

    def resumed_with(self, changes: "Settings") -> "Settings":
        for name, value in changes.given().items():
            if name not in _FREE_ON_RESUME and value != (stored := getattr(self, name)):
                began = (
                    f"with {_flag(name)} {stored}"
                    if stored is not None and stored is not False
                    else f"without {_flag(name)}"
                )
                raise ValueError(
                    f"This run began {began}, and --resume cannot change that. "
                    "Leave it out, or start a new run."
                )
        return replace(self, **changes.given())
