"""An environment that draws every observation into one array."""

from contextlib import closing

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

from replaybank.collection.collector import Collector, as_vec_env
from replaybank.envs.pixels import preprocess
from replaybank.envs.supervised import SupervisedVecEnv
from replaybank.envs.vector import GymnasiumVecEnv
from tests.envs.scripted import Counter
from tests.scripted import Constant

VECTORS = {
    "one environment": lambda: as_vec_env(Counter()),
    "SB3's, wrapped": lambda: VecMonitor(DummyVecEnv([Counter])),
    "workers": lambda: SupervisedVecEnv([Counter], "fork"),
    "same step": lambda: GymnasiumVecEnv(SyncVectorEnv([Counter], autoreset_mode=AutoresetMode.SAME_STEP)),
}


@pytest.mark.parametrize("kind", VECTORS)
def test_collection_keeps_an_episodes_last_observation(kind):
    with closing(VECTORS[kind]()) as vector:
        collector = Collector(vector, Constant(0))
        collector.reset()
        reached = [collector.step().next_obs[0].tolist() for _ in range(4)]
    assert reached == [[1, 1], [1, 2], [1, 3], [2, 1]]


def test_the_users_environment_is_left_as_it_was():
    env = Monitor(Counter())
    collector = Collector(as_vec_env(env), Constant(1))
    collector.reset()
    with pytest.raises(ZeroDivisionError):
        collector.step()
    assert "step" not in vars(env)


@pytest.mark.parametrize(("frame_stack", "last"), [(None, [1, 3]), (2, [[1, 2], [1, 3]])])
def test_the_command_lines_preprocessing(frame_stack, last):
    vector = DummyVecEnv([lambda: preprocess(Counter(), frame_stack=frame_stack)])
    vector.reset()
    infos = [vector.step(np.array([0]))[3] for _ in range(3)][-1]
    assert infos[0]["terminal_observation"].tolist() == last
