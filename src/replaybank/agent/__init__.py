"""An SB3 algorithm driven one step at a time, by the caller's loop."""

from replaybank.agent.step_agent import StepAgent

__all__ = ["StepAgent"]
