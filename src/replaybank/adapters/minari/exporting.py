"""Writing a bank or a replay buffer as a Minari dataset."""

import warnings
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from tqdm import tqdm

from replaybank.adapters.minari import datasets
from replaybank.adapters.minari.actions import EXACT_ACTIONS, must_unscale
from replaybank.adapters.minari.datasets import minari, row
from replaybank.adapters.minari.metadata import metadata_of
from replaybank.adapters.minari.sb3 import bank_of, copied_infos
from replaybank.bank.episode import Episode
from replaybank.bank.internals import Internals, StepList
from replaybank.bank.reading.readable import Readable
from replaybank.schema import action_scales
from replaybank.schema.tree import mapped


def export_dataset(
    buffer: Any,
    dataset_id: str,
    *,
    scale_actions: bool | None = None,
    info_keys: Collection[str] | None = None,
    **metadata: Any,
) -> Any:
    """Write every transition as a new local dataset, with no lossy encoding.

    Episodes go environment by environment, oldest first. One that breaks off is marked as truncated. A bank's
    fields become infos, and an episode's `meta` its metadata. If the export fails, no dataset is left behind.
    Minari has no place for a step's own discount, so it becomes the info `discount`, with a warning.

    Minari needs a final observation. An episode that has none repeats its last one if it terminated, and
    otherwise loses its last action and reward. A warning says how many there were.

    The dataset is HDF5, with no compression and no priorities. Give `env=` if its `recover_environment()` is
    to work. An episode whose start was overwritten keeps what is left. Each info's first entry, which is the
    reset's, is zeros. Minari sorts the keys of a `Dict` and declares every `Discrete` as int64. HDF5 cannot
    hold a name that has a `/`, is `""` or `"."`, or is not text.

    Under `optimize_memory_usage`, a full buffer's oldest row is left out, and SB3's own buffer has lost each
    episode's last observation. Scaled actions also go in the info `replaybank_scaled_action`, from which
    `fill_buffer` restores them exactly.

    :param buffer: a `Bank`, a `View` of one, or a replay buffer, ours or SB3's
    :param dataset_id: such as `"pong/random-v0"`, under `MINARI_DATASETS_PATH`
    :param scale_actions: whether bounded `Box` actions are stored scaled to [-1, 1], and so must be put back
        in the environment's range. Needed only where the buffer's `scaled_actions` does not say.
    :param info_keys: which of the infos that a HER buffer copied to export; by default, all
    :param metadata: arguments of `minari.create_dataset_from_buffers`, such as `env` and `description`
    :returns: the `MinariDataset`
    :raises ValueError: if there are no transitions, the bank has a `reward_space`, Minari cannot store a
        space, a copied info is not numeric at every step, or the scale of the actions is not known or is not
        as given
    :raises FileExistsError: if the dataset exists

    Example::

        dataset = export_dataset(bank, "cartpole/random-v0", env="CartPole-v1")
    """
    datasets.check_new_id(dataset_id)
    bank = Internals(buffer).on_host() if isinstance(buffer, Readable) else bank_of(buffer)
    if not len(bank):
        raise ValueError("The buffer is empty, so there is nothing to export. Add transitions first.")
    summary = Internals(bank).summary()
    if shape := summary.schema.reward_shape:
        raise ValueError(
            f"Minari holds one reward for each step, but this bank's have the shape {shape}. Keep it with "
            "bank.save, or add its episodes to a new bank with one reward each, and the others as a field."
        )
    datasets.check_storable(bank.observation_space, "the observation space")
    datasets.check_storable(bank.action_space, "the action space")
    datasets.check_storable(spaces.Dict(bank.fields), "the fields")
    held = Internals(bank).step_list(as_stored=True)
    stored = held.actions[0] if held.actions else np.zeros(0)
    unscale = must_unscale(bank.action_space, stored, summary.action_scale, scale_actions)
    copied = copied_infos(buffer, info_keys)

    metas: list[dict[str, Any]] = []
    fixed = {"observation_space": bank.observation_space, "action_space": bank.action_space}
    with datasets.removed_on_failure(dataset_id), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"`?\w+`? is (set to )?None")  # one for each optional field
        dataset = minari.create_dataset_from_buffers(
            dataset_id,
            _episodes(bank, held, unscale, copied, metas),
            data_format="hdf5",
            jpeg_encoding=False,
            **fixed,
            **metadata,
        )
        if any(metas):
            dataset.storage.update_episode_metadata(
                [metadata_of(meta) for meta in metas if meta], [n for n, meta in enumerate(metas) if meta]
            )
        if bank.fields:
            described = {name: minari.serialization.serialize_space(x) for name, x in bank.fields.items()}
            dataset.storage.update_metadata({datasets.FIELDS: described})
        if summary.schema.has_discounts:
            dataset.storage.update_metadata({datasets.HAS_DISCOUNTS: True})
    if summary.own_discounts:
        warnings.warn(
            "Minari has no place for a step's own discount, so it is kept as the info 'discount'. "
            "import_dataset makes it the discount again, but other readers will not apply it.",
            stacklevel=2,
        )
    return dataset


def _episodes(
    bank: Readable, held: StepList, unscale: bool, copied: dict[str, Any], metas: list[dict[str, Any]]
) -> Iterator[Any]:
    """The partial episodes too, which `bank.episodes` leaves out. It notes the meta of each in `metas`."""
    order = np.argsort(held.streams[held.spans.firsts], kind="stable").tolist()
    repeated = shortened = 0
    for number in tqdm(order, "Exporting", leave=False, disable=None, unit="episode"):
        episode = held.episodes[number]
        if not episode.has_final_obs:
            repeated += episode.terminated
            shortened += not episode.terminated
            if not (episode.terminated or len(episode) > 1):
                continue
        metas.append(episode.meta)
        positions = episode.id - held.first_id
        infos = episode.fields | row(copied, positions)
        is_scalable = action_scales.is_scaled_by_sb3(bank.action_space)
        actions = held.actions[0][positions] if is_scalable else episode.action
        if unscale:
            infos[EXACT_ACTIONS] = actions
            actions = action_scales.to_env(actions, bank.action_space)
        yield _for_minari(bank, episode, actions, infos)
    if repeated or shortened:
        warnings.warn(
            f"Minari has no place for an episode with no final observation. {repeated:,} that terminated "
            f"repeat their last observation, and {shortened:,} that did not have lost their last step.",
            stacklevel=1,
        )


def _after_reset(values: np.ndarray) -> np.ndarray:
    """Minari's infos begin with that of the reset. It gets zeros."""
    return np.concatenate([np.zeros_like(values[:1]), values])


def _for_minari(bank: Readable, episode: Episode, actions: Any, infos: dict[str, Any]) -> Any:
    observations = episode.obs[:]
    rewards = episode.reward
    if not episode.has_final_obs and episode.terminated:
        observations = mapped(lambda each: np.concatenate([each, each[-1:]]), observations)
    elif not episode.has_final_obs:
        actions, rewards, infos = mapped(lambda each: each[:-1], (actions, rewards, infos))
    terminations, truncations = np.zeros((2, len(rewards)), bool)
    terminations[-1] = episode.terminated
    truncations[-1] = not episode.terminated or bank.get(episode.id[-1:]).truncated[0]  # it may be both
    return minari.data_collector.EpisodeBuffer(
        observations=observations,
        actions=actions,
        rewards=rewards,
        terminations=terminations,
        truncations=truncations,
        infos=mapped(_after_reset, infos),
    )
