"""Reading an SB3 replay buffer, ours or SB3's own, as a bank."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from replaybank._extras import require
from replaybank.adapters.minari.datasets import is_hdf5_name, row
from replaybank.bank.bank import Bank

# What SB3 and its wrappers put in an info. A dataset has each of them in another form.
_SB3_INFOS = "TimeLimit.truncated", "terminal_observation", "episode"


def check_buffer(buffer: Any, advice: str) -> None:
    if not isinstance(buffer, require("stable_baselines3.common.buffers", "sb3").ReplayBuffer):
        raise ValueError(
            f"This takes no {type(buffer).__name__}. Pass a replay buffer, ours or SB3's. {advice}"
        )


def bank_of(buffer: Any) -> Bank:
    """Our buffer's own bank. The rows of SB3's are added to a new one, which finds where episodes end."""
    check_buffer(buffer, "A Bank will do too.")
    from replaybank.buffers.replay import CompressedReplayBuffer

    if isinstance(buffer, CompressedReplayBuffer):
        return buffer.bank
    rows = buffer.buffer_size
    shares_arrays = buffer.optimize_memory_usage
    numbers = _row_numbers(buffer)
    spaces = buffer.observation_space, buffer.action_space
    copy = CompressedReplayBuffer(
        max(len(numbers), 1) * buffer.n_envs,
        *spaces,
        "cpu",
        buffer.n_envs,
        scaled_actions=getattr(buffer, "scaled_actions", None),
    )
    for slot in (number % rows for number in numbers):
        following = (
            (buffer.observations, (slot + 1) % rows) if shares_arrays else (buffer.next_observations, slot)
        )
        infos = [{"TimeLimit.truncated": timeout} for timeout in buffer.timeouts[slot]]
        columns = buffer.actions[slot], buffer.rewards[slot], buffer.dones[slot]
        copy.add(row(buffer.observations, slot), row(*following), *columns, infos)
    return copy.bank


def _row_numbers(buffer: Any) -> range:
    """The rows that can be read, oldest first. They count on past the end of the ring."""
    oldest = buffer.pos + buffer.optimize_memory_usage if buffer.full else 0  # that option spoils one row
    return range(oldest, buffer.pos + buffer.buffer_size * buffer.full)


def copied_infos(buffer: Any, keys: Collection[str] | None) -> dict[str, Any]:
    """The infos that a HER buffer copied, as arrays with a row for each of its bank's ids, in their order."""
    if isinstance(keys, str):
        raise ValueError(f"info_keys must be a list of keys, not {keys!r}.")
    if not getattr(buffer, "copy_info_dict", False):
        if keys:
            raise ValueError("info_keys is for a HER buffer with copy_info_dict=True. Leave it out.")
        return {}
    infos = buffer.infos[np.array(_row_numbers(buffer)) % buffer.buffer_size].ravel().tolist()
    if keys is None:
        keys = dict.fromkeys(key for info in infos for key in info if key not in _SB3_INFOS)
    columns = {key: _column(infos, key) for key in keys}
    if unfit := [key for key, column in columns.items() if column is None]:
        raise ValueError(
            f"A dataset's infos need numbers of one shape at every step, which the buffer's {unfit} lack. "
            f"Pass info_keys={[key for key in columns if key not in unfit]} to export only the others."
        )
    return columns


def _column(infos: list[Any], key: str) -> Any:
    """Every info's value for `key`, in an array or a dict of them; None if they do not make one."""
    if not (is_hdf5_name(key) and all(isinstance(info, Mapping) and key in info for info in infos)):
        return None
    values = [info[key] for info in infos]
    if all(isinstance(value, Mapping) for value in values):
        parts = {inner: _column(values, inner) for inner in {inner for value in values for inner in value}}
        return None if any(part is None for part in parts.values()) else parts
    try:
        column = np.array(values)
    except ValueError:
        return None
    return column if column.dtype.kind in "biuf" else None
