"""Exporting a run of `replaybank train`, with a spec from which Minari can rebuild its environment."""

import os
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from replaybank.adapters.minari import datasets
from replaybank.adapters.minari.exporting import export_dataset

if TYPE_CHECKING:
    from replaybank.runs.config.settings import Settings

# Datasets store this name, so it must go on working.
_ENTRY_POINT = "replaybank.adapters.minari.run_env:RunEnv"
_PREPROCESSING = "wrappers", "pixels", "resize", "grayscale", "frame_stack", "action_repeat", "channels_first"


def export_run(run: str | os.PathLike[str], dataset_id: str, *, trust: bool = False, **metadata: Any) -> Any:
    """Write the replay buffer of a run's newest checkpoint as a new local dataset.

    The dataset's `recover_environment()` gives the run's environment, with its preprocessing. This builds
    the environment once, which imports the run's wrappers.

    Observations and rewards are preprocessed, but not normalized. If the run had any preprocessing, Atari's
    included, recovering its environment needs replaybank and those wrappers. Otherwise the dataset holds
    Gymnasium's own spec.

    :param run: the run's folder
    :param dataset_id: such as `"pong/dqn-v0"`, under `MINARI_DATASETS_PATH`
    :param trust: import the code that the run names, even if you have not trained with it on this machine
    :param metadata: arguments of `minari.create_dataset_from_buffers`, such as `author` and `description`
    :returns: the `MinariDataset`
    :raises ValueError: if the run has no replay buffer, names code that needs `trust`, or its environment no
        longer fits the buffer
    :raises FileExistsError: if the dataset exists

    Example::

        command = "train CartPole-v1 --steps 50 --eval-episodes 0 --out cartpole"
        subprocess.run([sys.executable, "-m", "replaybank", *command.split()], check=True)
        assert export_run("cartpole", "cartpole/dqn-v0").total_steps == 50
    """
    from replaybank.inspection.sources import open_source
    from replaybank.runs.config.trust import named_in, refuse_unknown
    from replaybank.runs.folder import RunFolder

    datasets.check_new_id(dataset_id)
    path = Path(os.path.expanduser(run))
    settings, _ = RunFolder(path).read_record()
    source = open_source(path)
    if source.buffer is None:
        raise ValueError(f"There is nothing to export: {source.why_no_buffer}.")
    known: dict[str, Any] = {"algorithm_name": str(settings.algo).upper()}
    if "env" not in metadata:
        if not trust:
            refuse_unknown(named_in(settings, {}), "pass trust=True")
        known["env"] = _spec(settings, source.buffer)
    return export_dataset(source.buffer, dataset_id, **known | metadata)


def _spec(settings: "Settings", buffer: Any) -> EnvSpec:
    """Gymnasium's own spec if the run adds nothing to it, since that can be rebuilt without replaybank."""
    from replaybank.adapters.minari.run_env import RunEnv
    from replaybank.runs.environments import is_atari, make_arguments

    def fits(env: gym.Env) -> bool:
        return (env.observation_space, env.action_space) == (buffer.observation_space, buffer.action_space)

    given = settings.given()
    env_id = given["env_id"]
    if not (is_atari(env_id) or any(given.get(name) for name in _PREPROCESSING)):
        with closing(gym.make(env_id, **make_arguments(settings))) as env:
            if fits(env) and env.spec is not None and isinstance(env.spec.entry_point, str):
                return env.spec
    described = {
        name: given[name] for name in ("env_id", "backend", "env_args", *_PREPROCESSING) if name in given
    }
    with closing(RunEnv(**described)) as env:
        if not fits(env):
            raise ValueError(
                f"{env_id} now has the spaces {env.observation_space} and {env.action_space}, which are not "
                "those of the run's buffer. Pass the environment as env=..., or env=None to record none."
            )
    return EnvSpec("replaybank/Run-v0", _ENTRY_POINT, kwargs=described)
