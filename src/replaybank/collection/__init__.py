"""The collection loop, which turns `VecEnv` steps into transitions and scores.

`Collector` steps an environment, a goal says when to stop, and sinks write to buffers; `play` joins them.
"""

from replaybank._extras import check_installed

check_installed("stable_baselines3", "sb3")

from replaybank.collection.collector import MAX_GAME_STEPS, Collector, as_vec_env
from replaybank.collection.goals import EpisodeQuota, StepBudget
from replaybank.collection.loop import play
from replaybank.collection.replay_sink import mark_gap
from replaybank.collection.sink_choice import list_buffers, open_sink
from replaybank.collection.step import Step

__all__ = [
    "MAX_GAME_STEPS",
    "Collector",
    "EpisodeQuota",
    "Step",
    "StepBudget",
    "as_vec_env",
    "list_buffers",
    "mark_gap",
    "open_sink",
    "play",
]
