"""Recovers the flags that say how an episode began or ended, which MLPro does not always pass to a policy.

Unless the policy has the environment's own state space object, an `Agent` hands it a copy of each state with
no flags, and a policy has no reference to its agent. The original is the argument of the agent's call.
"""

import inspect

from mlpro.bf.systems import State
from mlpro.rl import Agent


def with_flags(observation: State) -> State:
    """The state from which the calling agent took `observation`, or else `observation` itself."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code in (Agent.compute_action.__code__, Agent._adapt.__code__):
            return frame.f_locals["p_state"]
        frame = frame.f_back
    return observation
