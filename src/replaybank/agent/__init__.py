"""An SB3 algorithm driven one step at a time, by the caller's loop."""

from replaybank._extras import check_installed

check_installed("stable_baselines3", "sb3")

from replaybank.agent.step_agent import StepAgent

__all__ = ["StepAgent"]
