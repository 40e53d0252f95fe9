"""Records an agent in the environment's own rendering, and streams the frames to FFmpeg."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from numbers import Real
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from replaybank._extras import require
from replaybank._files import replacing
from replaybank.runs.config.settings import Settings
from replaybank.runs.environments import build_env, is_atari
from replaybank.runs.policies import scoring
from replaybank.runs.policies.saved_policy import SavedPolicy

_ATARI_FPS = 60
_USUAL_FPS = 30
_MOST_GIF_FPS = 25  # A GIF counts hundredths of a second, and browsers slow the fastest ones down.


def _encoding(suffix: str, fps: float) -> dict[str, Any]:
    if suffix == ".mp4":  # Players need even sides.
        options = ["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2", "-crf", "18", "-f", "mp4"]
        return {"codec": "libx264", "pix_fmt_out": "yuv420p", "output_params": options}
    # Each frame gets its own palette, or FFmpeg would hold the whole video in memory.
    slower = f"fps={_MOST_GIF_FPS}," if fps > _MOST_GIF_FPS else ""
    palette = "split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1:dither=none"
    return {"codec": "gif", "pix_fmt_out": "pal8", "output_params": ["-vf", slower + palette, "-f", "gif"]}


@contextmanager
def _writing(path: Path, fps: float) -> Iterator[Callable[[np.ndarray], None]]:
    """Yields the function that takes each frame. The file appears when it is complete."""
    ffmpeg = require("imageio_ffmpeg", "video")
    pipe = None
    shape = None
    encoding = _encoding(path.suffix.lower(), fps) | {"fps": fps, "quality": None, "macro_block_size": 1}

    def write(frame: np.ndarray) -> None:
        nonlocal pipe, shape
        if pipe is None:
            shape = frame.shape
            pipe = ffmpeg.write_frames(partial, shape[1::-1], ffmpeg_log_level="error", **encoding)
            pipe.send(None)
        if frame.shape != shape:
            raise ValueError(f"The environment's rendering changed its shape from {shape} to {frame.shape}.")
        pipe.send(frame)

    with replacing(path) as partial:
        try:
            yield write
        finally:
            if pipe is not None:
                pipe.close()
        try:  # imageio-ffmpeg ignores FFmpeg's exit code.
            ffmpeg.count_frames_and_secs(partial)
        except RuntimeError as error:
            raise OSError(f"FFmpeg could not write {path}. The disk may be full.") from error


class _Camera(gym.Wrapper):
    """Sits below every wrapper, so that it sees the steps that a repeated action or a frame skip hides."""

    def __init__(self, env: gym.Env, write: Callable[[np.ndarray], None]) -> None:
        super().__init__(env)
        self._write = write
        # The vector resets after the last episode too, so a reset's frames wait until the agent acts.
        self._waiting: list[np.ndarray] = []

    def _frame(self) -> np.ndarray:
        return np.array(self.env.render(), order="C")  # a copy, in case the environment reuses its array

    def reset(self, **options: Any) -> Any:
        result = self.env.reset(**options)
        self._waiting = [self._frame()]
        return result

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        if self._waiting:
            self._waiting.append(self._frame())
        else:
            self._write(self._frame())
        return result

    def before_action(self) -> None:
        for frame in self._waiting:
            self._write(frame)
        self._waiting = []


def _real_time_fps(settings: Settings, env: gym.Env) -> float:
    if is_atari(str(settings.env_id)):
        return _ATARI_FPS / float(np.mean(env.spec.kwargs.get("frameskip", 1) if env.spec else 1))
    seconds = getattr(env, "dt", None)  # Physics tasks have it, and dm_control's render_fps is wrong.
    if isinstance(seconds, Real) and float(seconds) > 0:
        return 1 / float(seconds)
    return env.metadata.get("render_fps") or _USUAL_FPS


def record(
    settings: Settings,
    agent: SavedPolicy,
    path: Path,
    episodes: int,
    seed: int,
    fps: float | None,
    max_game_steps: int | None,
) -> list[float]:
    """Write full episodes to an .mp4 or .gif file, and return their scores."""
    with scoring.seeded(seed), closing(build_env(settings, 1, seed, renders=True)) as env:
        wrapper = env.unwrapped.envs[0]  # type: ignore[attr-defined]
        while isinstance(wrapper.env, gym.Wrapper):
            wrapper = wrapper.env
        path.parent.mkdir(parents=True, exist_ok=True)
        with _writing(path, fps or _real_time_fps(settings, wrapper.env)) as write:
            camera = _Camera(wrapper.env, write)
            wrapper.env = camera
            return scoring.play_episodes(settings, agent, env, episodes, camera.before_action, max_game_steps)
