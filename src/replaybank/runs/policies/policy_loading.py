"""Builds a `SavedPolicy` from a run's settings and weights, or from a file that any SB3 algorithm saved."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.utils import ConstantSchedule
from stable_baselines3.common.vec_env import VecNormalize

from replaybank.runs import building, environments
from replaybank.runs.checkpoints import model_state, pickled_data, store
from replaybank.runs.checkpoints.model_file import ModelFile, not_a_model
from replaybank.runs.config import arguments, names, trust
from replaybank.runs.config.settings import Settings
from replaybank.runs.folder import RunFolder
from replaybank.runs.policies.saved_policy import NORMALIZATION, SavedPolicy, normalization_of

# The attributes of a model that say how to build its policy.
_POLICY_ATTRIBUTES = ("policy_class", "policy_kwargs", "observation_space", "action_space", "use_sde")


def _built(file: ModelFile, attributes: dict[str, Any]) -> SavedPolicy:
    cls = attributes["policy_class"]
    options = dict(attributes["policy_kwargs"])
    if issubclass(cls, ActorCriticPolicy):  # Off-policy algorithms keep this among the options.
        options["use_sde"] = attributes["use_sde"]
    # ARS has no optimizer, so its policies take no learning rate.
    is_ars = any(base.__module__ == "sb3_contrib.ars.policies" for base in cls.__mro__)
    schedule = () if is_ars else (ConstantSchedule(0.0),)
    try:
        policy = cls(attributes["observation_space"], attributes["action_space"], *schedule, **options)
        policy.load_state_dict(file.parts["policy"])
    except (AssertionError, TypeError, KeyError, RuntimeError) as error:
        raise ValueError(f"The weights in {file.path} do not fit the policy's settings: {error}") from error
    return SavedPolicy(file.path, policy, attributes)


def _checkpoints_normalization(checkpoint: Path, options: dict[str, Any], env: Any) -> dict[str, Any] | None:
    """What `keep_normalization` would keep, from the statistics in the manifest."""
    normalize = VecNormalize(env, **options)
    if not normalize.norm_obs:
        return None
    saved = store.read_manifest(checkpoint)["normalization"] or {}
    model_state.read_statistics(normalize, checkpoint, saved)()
    return normalization_of(normalize)


def from_run(folder: RunFolder, path: Path | None = None) -> SavedPolicy:
    """The model in `path`, or else the run's newest. The run may be training meanwhile.

    What the run's settings name is imported, so the caller first checks that with `trust`.
    """
    settings, hyperparameters = building.checked_record(folder)
    use_sde = hyperparameters.get("use_sde", False)
    options = arguments.policy_options(hyperparameters.get("policy_kwargs") or {})
    # Every back end has the same spaces, and this one is always installed.
    with closing(environments.build_env(replace(settings, backend="sb3"), 1, None)) as env:
        from_settings = {
            "policy_class": arguments.policy_class(settings, hyperparameters["policy"]),
            "policy_kwargs": options | ({"use_sde": True} if use_sde else {}),
            "observation_space": BaseAlgorithm._wrap_env(env).observation_space,  # with channels first
            "action_space": env.action_space,
            "use_sde": use_sde,
        }

        def read(model: Path) -> SavedPolicy:
            file = ModelFile(model)
            attributes = {name: file.attribute(name) for name in ("num_timesteps", "exploration_rate")}
            if settings.normalize is not None:
                attributes[NORMALIZATION] = (
                    file.attribute(NORMALIZATION)
                    if model.absolute().parent == folder.path.absolute()
                    else _checkpoints_normalization(model.parent, settings.normalize, env)
                )
            return _built(file, from_settings | attributes)

        agent = folder.read_newest(read) if path is None else read(path)
    if agent is None:
        raise ValueError(f"{folder.path} has no checkpoint yet. Wait for its first, or resume it.")
    return agent


def _library_attributes(file: ModelFile) -> dict[str, Any]:
    """The attributes of a model that is made only of the libraries' own classes."""
    attributes = {name: file.attribute(name) for name in (*_POLICY_ATTRIBUTES, *SavedPolicy.ATTRIBUTES)}
    policy = attributes["policy_class"]
    options = attributes["policy_kwargs"]
    if not (isinstance(policy, str) and isinstance(options, dict)):
        raise ValueError(f"{file.path} does not name its policy.")
    for each in trust.named_in(Settings(), {"policy": policy, "policy_kwargs": options}):
        if not each.is_harmless():
            raise ValueError(f"{file.path} needs the code of {each.text}.")
    classes = {
        "policy_class": names.find("The policy", policy),
        "policy_kwargs": arguments.policy_options(options),
    }
    return attributes | classes


def _saved_normalization(path: Path, observed: Any) -> dict[str, Any] | None:
    """From the file that `VecNormalize.save` wrote, whose pickle is read as data."""
    try:
        env = pickled_data.read(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not a file that VecNormalize saved ({error}).") from error
    if not isinstance(env, VecNormalize):
        raise ValueError(f"{path} is not a file that VecNormalize saved.")
    if not env.norm_obs:
        return None
    if _sizes(env.observation_space) != _sizes(observed):
        raise ValueError(
            f"{path} normalizes {env.observation_space}, but the model observes {observed}. Give the file "
            "that was saved with this model."
        )
    return normalization_of(env)


def _sizes(space: Any) -> Any:
    """Not the shapes, since a model may have turned its images."""
    parts = space.spaces if isinstance(space, spaces.Dict) else {None: space}
    return {key: sorted(part.shape or ()) for key, part in parts.items()}


def _attributes(file: ModelFile, trusted: bool) -> dict[str, Any]:
    if trusted:
        with open(file.path, "rb") as opened:
            attributes = load_from_zip_file(opened, device="cpu")[0] or {}
        if not attributes.keys() >= set(_POLICY_ATTRIBUTES):
            raise not_a_model(file.path)
        return attributes
    try:
        return _library_attributes(file)
    except ValueError as error:
        raise ValueError(f"{error} If you trust the file, add --trust, which runs its code.") from error


def _lacks_its_normalization(file: ModelFile) -> bool:
    """An on-policy model keeps a raw observation only under `VecNormalize`. Off-policy ones always do."""
    is_on_policy = file.has("gae_lambda") or file.has("n_delta")  # The second is ARS's.
    # A run's models record their normalization, even if they have none.
    return is_on_policy and file.has("_last_original_obs") and NORMALIZATION not in file.names


def from_file(path: Path, trusted: bool = False, statistics: Path | None = None) -> SavedPolicy:
    """A model from outside any run. Its pickles are run only if it is `trusted`.

    `statistics` is the file of the `VecNormalize` that it was trained with.
    """
    file = ModelFile(path)
    attributes = _attributes(file, trusted)
    if statistics is not None:
        attributes[NORMALIZATION] = _saved_normalization(statistics, attributes["observation_space"])
    elif _lacks_its_normalization(file):
        raise ValueError(
            f"{path} was trained under VecNormalize, and does not hold its statistics. Give the file that "
            "VecNormalize.save wrote as --vec-normalize."
        )
    return _built(file, attributes)
