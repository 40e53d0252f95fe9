"""Finding a data set's format, and reading it into a bank."""

import errno
import os
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from types import ModuleType
from typing import Any

from tqdm import tqdm

from replaybank import _arguments
from replaybank.bank.bank import Bank
from replaybank.datasets import (
    d4rl,
    diffusion_policy,
    dopamine,
    episodes,
    maniskill,
    minari,
    ogbench,
    robomimic,
)
from replaybank.datasets.request import NotBytes, Request

# Each has `fits(path)`, and `episodes(path, request)`, which yields the arguments of `add_episode`. Minari's
# has `read` in its place, since its adapter builds the bank.
FORMATS: dict[str, ModuleType] = {
    "dopamine": dopamine,
    "robomimic": robomimic,
    "maniskill": maniskill,
    "diffusion-policy": diffusion_policy,
    "d4rl": d4rl,
    "ogbench": ogbench,
    "episodes": episodes,
    "minari": minari,
}


def formats_of(path: Path) -> list[str]:
    """The formats whose layout a file or a folder has."""
    try:
        return [name for name, module in FORMATS.items() if module.fits(path)]
    except ValueError as error:
        raise ValueError(f"Cannot read {path}. {error}") from error


def bytes_on_disk(path: Path) -> int:
    """Of all in a folder, or of a file. One of Dopamine's files stands for its whole checkpoint."""
    if path.is_dir():
        return sum(each.stat().st_size for each in path.rglob("*") if each.is_file())
    files = path.parent.glob(f"*_ckpt{''.join(path.suffixes[-2:])}") if dopamine.fits(path) else [path]
    return sum(each.stat().st_size for each in files)


def _format(path: Path, asked: str | None) -> str:
    if asked is not None and asked not in FORMATS:
        raise ValueError(f"format must be one of {list(FORMATS)}, not {asked!r}.")
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    found = formats_of(path)
    if not found:
        raise ValueError(
            f"{path} is in none of the formats {list(FORMATS)}. Give the data set's own file or folder, or "
            "open it yourself and pass its arrays to Bank.from_arrays."
        )
    if asked is None and len(found) > 1:
        raise ValueError(f"{path} fits the formats {found}. Choose one with format=.")
    if asked is not None and asked not in found:
        raise ValueError(f"{path} is not in the format {asked!r}, but fits {found}. Leave format out.")
    return asked or found[0]


def _ahead(source: Iterator[dict[str, Any]], reader: ThreadPoolExecutor, bar: tqdm) -> Iterator[Any]:
    """Decompress the next episode while the bank compresses this one. Both release the GIL."""
    coming = reader.submit(next, source, None)
    while (episode := coming.result()) is not None:
        coming = reader.submit(next, source, None)
        yield episode
        bar.update()


def _bank(module: ModuleType, path: Path, request: Request, options: dict[str, Any]) -> Bank:
    while True:
        bar = request.bar = tqdm(desc="Reading", leave=False, disable=None, unit="episode")
        with bar, closing(module.episodes(path, request)) as source, ThreadPoolExecutor(1) as reader:
            try:
                return Bank.from_episodes(_ahead(source, reader, bar), **options)
            except NotBytes as found:
                request.float_images.add(found.key)


def read(
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    keys: Collection[str] | None = None,
    time_limit: int | None = None,
    **options: Any,
) -> Bank:
    """A new bank of a data set's episodes, read one at a time. Nothing in a file is run.

    Other arrays become fields, and an episode's attributes become its `meta`. A warning names anything else
    that is left out. If reading fails, no bank is left in `directory`.

    :param path: the data set's file or folder
    :param format: `"dopamine"`, `"robomimic"`, `"maniskill"`, `"diffusion-policy"`, `"d4rl"`, `"ogbench"`,
        `"episodes"` or `"minari"`. It is needed only where two would fit.
    :param keys: keep only these entries of the observation. A nested one is written `"camera/rgb"`.
    :param time_limit: for a D4RL file with no `timeouts`, the steps after which its episodes were cut
    :param options: as in `Bank.from_episodes`, such as `directory` and `seed`
    :returns: a bank with no capacity, unless it is given one
    :raises ValueError: if the format is not known, the file is damaged, its arrays differ in length, it holds
        a pickle or a link to another file, or an array is past the limits: 2 ** 28 rows, and 4 GiB in one
        episode or chunk
    :raises FileNotFoundError: if there is nothing at `path`
    :raises ModuleNotFoundError: if the format needs the `datasets` or the `minari` extra

    Example::

        terminals = np.arange(100) % 20 == 19
        np.savez("maze.npz", observations=np.ones((100, 2)), actions=np.ones((100, 2)), terminals=terminals)
        assert len(read("maze.npz").episodes) == 5
    """
    path = Path(path).expanduser()
    if keys is not None and (isinstance(keys, str) or not keys or not all(isinstance(x, str) for x in keys)):
        raise ValueError(f"keys must be a list of some of the observation's keys, not {keys!r}.")
    module = FORMATS[_format(path, format)]
    if time_limit is not None:
        time_limit = _arguments.whole_number("time_limit", time_limit, 1)
        if module is not d4rl:
            raise ValueError(f"time_limit is for D4RL's files, and {path} marks its episodes. Leave it out.")
    try:
        if module is minari:
            return minari.read(path, keys, options)
        request = Request(keys, time_limit, has_space=options.get("observation_space") is not None)
        return _bank(module, path, request, options)
    except ValueError as error:
        raise ValueError(f"Cannot read {path}. {error}") from error
