"""An SB3 algorithm driven one step at a time, by a loop that belongs to someone else."""

from replaybank.agent.step_agent import StepAgent

__all__ = ["StepAgent"]
