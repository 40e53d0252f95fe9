"""Reading an SB3 replay buffer, ours or SB3's own, as a bank."""

from typing import Any

from replaybank.adapters.minari.datasets import row
from replaybank.bank.bank import Bank


def check_buffer(buffer: Any, advice: str) -> None:
    from stable_baselines3.common.buffers import ReplayBuffer

    if not isinstance(buffer, ReplayBuffer):
        raise ValueError(
            f"This takes no {type(buffer).__name__}. Pass a replay buffer, ours or SB3's. {advice}"
        )


def bank_of(buffer: Any) -> Bank:
    """Our buffer's own bank. The rows of SB3's are added to a new one, which finds where episodes end."""
    from replaybank.buffers.replay import CompressedReplayBuffer

    check_buffer(buffer, "A Bank will do too.")
    if isinstance(buffer, CompressedReplayBuffer):
        return buffer.bank
    rows, shares_arrays = buffer.buffer_size, buffer.optimize_memory_usage
    oldest = buffer.pos + shares_arrays if buffer.full else 0  # that option spoils one row
    numbers = range(oldest, buffer.pos + rows * buffer.full)
    spaces = buffer.observation_space, buffer.action_space
    copy = CompressedReplayBuffer(max(len(numbers), 1) * buffer.n_envs, *spaces, "cpu", buffer.n_envs)
    for slot in (number % rows for number in numbers):
        following = (
            (buffer.observations, (slot + 1) % rows) if shares_arrays else (buffer.next_observations, slot)
        )
        infos = [{"TimeLimit.truncated": timeout} for timeout in buffer.timeouts[slot]]
        columns = buffer.actions[slot], buffer.rewards[slot], buffer.dones[slot]
        copy.add(row(buffer.observations, slot), row(*following), *columns, infos)
    return copy.bank
