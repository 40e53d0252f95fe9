"""An SB3 logger whose files survive a kill, and continue from a checkpoint."""

import csv
import io
from importlib.util import find_spec
from math import isfinite
from pathlib import Path
from typing import Any

from stable_baselines3.common.logger import KVWriter, Logger, TensorBoardOutputFormat, filter_excluded_keys

from replaybank._files import replacing
from replaybank.runs.folder import RunFolder

STEP = "time/total_timesteps"
SPEED = "time/fps"
NBYTES = "buffer/nbytes"
SCORE = "rollout/ep_rew_mean"
EVAL_SCORE = "eval/mean_reward"
EVAL_CUT = "eval/cut_episodes"


def _read(path: Path) -> list[dict[str, Any]]:
    text = path.read_text(encoding="utf-8-sig") if path.exists() else ""
    whole_lines = text[: text.rfind("\n") + 1]  # A kill may have cut the last one short.
    return list(csv.DictReader(io.StringIO(whole_lines)))


def read_curves(path: Path, *columns: str) -> list[list[tuple[float, float]]]:
    """For each column, its finite values and their steps."""
    try:
        rows = _read(path)
        curves = [[(float(row[STEP]), float(row[name])) for row in rows if row.get(name)] for name in columns]
    except (KeyError, TypeError, ValueError, csv.Error) as error:
        raise ValueError(f"{path} is damaged ({error!r}). Move it away to go on without it.") from error
    return [[point for point in curve if isfinite(point[1])] for curve in curves]


class ProgressFile(KVWriter):
    """SB3's progress.csv. SB3's own writer empties the file when it opens it, and rewrites it in place."""

    def __init__(self, path: Path, steps: int) -> None:
        self._path = path
        try:
            rows = [row for row in _read(path) if int(row[STEP]) <= steps]
            self._columns = list(rows[0]) if rows else [STEP]
        except (KeyError, TypeError, ValueError, csv.Error) as error:
            raise ValueError(f"{path} is damaged. Move it away to go on with a new one.") from error
        self._rewrite(rows)

    def _rewrite(self, rows: list[dict[str, Any]]) -> None:
        with replacing(self._path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, self._columns, lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)

    def write(
        self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0
    ) -> None:
        row = filter_excluded_keys(key_values, key_excluded, "csv") | {STEP: step}
        if new := sorted(row.keys() - self._columns):
            self._columns += new
            self._rewrite(_read(self._path))
        with self._path.open("a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, self._columns, lineterminator="\n").writerow(row)

    def close(self) -> None:
        """No file is held open."""


class _TensorBoard(TensorBoardOutputFormat):
    """Hides what was logged after the checkpoint."""

    def __init__(self, folder: Path, steps: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.writer = SummaryWriter(str(folder), purge_step=steps + 1)
        self._is_closed = False


def open_logger(folder: RunFolder, steps: int) -> Logger:
    """The logger of a run that has taken `steps` steps."""
    formats: list[KVWriter] = [ProgressFile(folder.progress, steps)]
    if find_spec("tensorboard"):
        formats.append(_TensorBoard(folder.tensorboard, steps))
    return Logger(str(folder.path), formats)


def open_evaluation_log(folder: RunFolder, steps: int, main: Logger) -> Logger:
    """Evaluations fall between the rows of progress.csv, so they have a file of their own."""
    shared = [each for each in main.output_formats if not isinstance(each, ProgressFile)]
    return Logger(None, [ProgressFile(folder.evaluations, steps), *shared])
