"""A worker that raises or is killed, in every vector that has workers."""

import gc
import subprocess
import sys
import weakref
from contextlib import closing

import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv

from replaybank import make_env
from replaybank.envs.supervised import SupervisedVecEnv, WorkerError
from replaybank.envs.vector import GymnasiumVecEnv
from replaybank.envs.workers import VecEnv
from tests.envs.scripted import Counter

# Each name gives a builder, an action that makes the environment raise, and the exception.
VECTORS = {
    "make_env": (lambda: make_env("PongNoFrameskip-v4", 2), 99, "(?s)Traceback.*IndexError"),
    "create_factory": (
        lambda: VecEnv.create_factory(Counter, vec_env_size=2)[0](),
        1,
        "(?s)Traceback.*in step.*melted",
    ),
    "gymnasium": (
        lambda: GymnasiumVecEnv(AsyncVectorEnv([Counter] * 2)),
        1,
        "(?s)Traceback.*in step.*melted",
    ),
}


@pytest.fixture(params=VECTORS)
def vector(request):
    build, bad_action, message = VECTORS[request.param]
    env = build()
    env.reset()
    processes = (env.env if request.param == "gymnasium" else env.unwrapped).processes
    yield env, processes, bad_action, message
    env.close()
    assert not any(process.is_alive() for process in processes)


def test_a_worker_that_raises(vector):
    env, _, bad_action, message = vector
    with pytest.raises(WorkerError, match="Worker 1 raised") as caught:
        env.step(np.array([0, bad_action]))
    caught.match(message)
    with pytest.raises(RuntimeError, match="closed"):
        env.reset()


def test_a_worker_that_is_killed(vector):
    env, processes, *_ = vector
    processes[1].kill()
    processes[1].join()
    with pytest.raises(WorkerError, match="Worker 1 was killed by SIGKILL"):
        env.step(np.array([0, 0]))


def test_close_returns_when_nobody_has_noticed_the_death(vector):
    env, processes, *_ = vector
    env.step_async(np.array([0, 0]))
    processes[0].kill()
    env.close()
    assert processes[1].exitcode is not None


def test_a_dead_workers_pipe_that_raises_when_polled_as_on_windows():
    env = SupervisedVecEnv([Counter])
    env.reset()

    def poll(timeout=0):
        raise BrokenPipeError(109, "The pipe has been ended")

    env.step_async(np.array([0]))
    env.processes[0].kill()
    env.remotes[0].pipe.poll = poll
    with pytest.raises(WorkerError, match="Worker 0 was killed by SIGKILL"):
        env.step_wait()


# The second ends the fork server, as a script without a guard does from Python 3.14.
@pytest.mark.parametrize("setup", ["", "multiprocessing.set_executable(shutil.which('false'))"])
def test_a_script_without_a_main_guard_is_told_the_fix(setup, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        f"import multiprocessing, shutil, replaybank\n{setup}\nreplaybank.make_env('ALE/Pong', 2)"
    )
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
    last_line = result.stderr.splitlines()[-1]
    assert "WorkerError: Worker" in last_line and 'if __name__ == "__main__":' in last_line


def test_a_worker_that_fails_to_build():
    with pytest.raises(WorkerError, match=r"(?s)Worker 1 raised.*unexpected keyword argument 'width'"):
        SupervisedVecEnv([Counter, lambda: Counter(width=1)])


def test_an_unknown_attribute_leaves_the_workers_alive():
    env = SupervisedVecEnv([Counter])
    with pytest.raises(AttributeError, match="width"):
        env.get_attr("width")
    assert env.get_attr("length") == [3]
    env.close()
    assert env.processes[0].exitcode == 0


def test_a_forked_worker_inherits_no_garbage():
    """It could crash on freeing an object whose threads it does not have."""
    dropped = Counter()
    dropped.itself = dropped
    reference = weakref.ref(dropped)
    gc.collect()  # It is now old, so it will not soon be collected by chance.
    del dropped
    with closing(SupervisedVecEnv([Counter], "fork")):
        assert reference() is None
