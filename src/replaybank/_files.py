"""Writing files so that a kill, a power cut or a full disk cannot leave one half written."""

import errno
import os
import secrets
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# How file systems say that they lack an operation. Any other error, such as EIO, means that data may be lost.
_UNSUPPORTED = {errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.ENOTTY}
# Windows cannot open a folder, and some network file systems refuse to sync one in these ways too.
_REFUSED_FOR_FOLDERS = _UNSUPPORTED | {errno.EACCES, errno.EPERM, errno.EBADF, errno.EISDIR, errno.EROFS}
_ACL = "system.posix_acl_access"


class Descriptor:
    """A file descriptor that no interrupt can leak. It is closed by `close`, by `with`, or when dropped."""

    _held: list[int] = []  # noqa: RUF012 (for `__del__`, if `__init__` was interrupted)

    def __init__(self) -> None:
        self._held = []
        self._close = map(os.close, iter(self._held.pop, None))

    def open(self, path: str | os.PathLike[str], flags: int, mode: int = 0o666) -> int:
        self._held.extend(map(os.open, [path], [flags], [mode]))  # no signal is handled inside one C call
        return self.number

    @property
    def number(self) -> int:
        return self._held[0]

    def write_at(self, offset: int, data: memoryview) -> None:
        while (done := os.pwrite(self.number, data, offset)) < len(data):
            offset += done
            data = data[done:]

    def close(self, *error: object) -> None:
        if self._held:
            next(self._close)

    def __enter__(self) -> "Descriptor":
        return self

    __exit__ = close

    def __del__(self) -> None:
        self.close()


def _sync(path: str | os.PathLike[str], flags: int, ignored: set[int]) -> None:
    try:
        with Descriptor() as file:
            os.fsync(file.open(path, flags))
            if sys.platform == "darwin":  # where fsync leaves the data in the drive's own cache
                import fcntl

                fcntl.fcntl(file.number, fcntl.F_FULLFSYNC)
    except OSError as error:
        if error.errno not in ignored:
            raise


def sync_file(path: str | os.PathLike[str]) -> None:
    """Wait until a file's contents are on the disk, if its file system can do that."""
    _sync(path, os.O_RDWR, _UNSUPPORTED)


def sync_folder(path: str | os.PathLike[str]) -> None:
    """Wait until a folder's list of names is on the disk, if its file system can do that."""
    _sync(path, os.O_RDONLY, _REFUSED_FOR_FOLDERS)


def leftovers(folder: Path) -> list[Path]:
    """The temporary files of `replacing` in a folder. If nothing is writing, a kill left them there."""
    ours = list(folder.glob("." + "[0-9a-f]" * 16 + ".partial"))
    # safetensors writes to one of ours through a `.tmp` file. Other programs use such names too, so those
    # count only while one of ours is there. They are listed first so that they are deleted first.
    return [*folder.glob(".tmp" + "[0-9A-Za-z]" * 6), *ours] if ours else []


def remove_leftovers(folder: Path) -> None:
    """The caller holds the folder's lock, so nothing is writing."""
    for path in leftovers(folder):
        path.unlink()


def copy_permissions(source: Path, target: Path) -> None:
    """Open `target` to those who may use `source`. FAT and many network mounts have no permissions."""
    wanted = source.stat()
    made = target.stat()
    mode = stat.S_IMODE(wanted.st_mode)
    if sys.platform == "linux":
        with suppress(OSError):
            if _ACL in os.listxattr(source):
                os.setxattr(target, _ACL, os.getxattr(source, _ACL))
            elif _ACL in os.listxattr(target):  # the folder's default
                os.removexattr(target, _ACL)
    if made.st_gid != wanted.st_gid:
        try:
            os.chown(target, -1, wanted.st_gid)
        except OSError:  # It stays in another group, which gets no more than everyone has.
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    with suppress(OSError):
        target.chmod(mode)
    if made.st_uid != wanted.st_uid:
        with suppress(OSError):  # Only root may give a file away.
            os.chown(target, wanted.st_uid, -1)


@contextmanager
def replacing(path: str | os.PathLike[str], like: Path | None = None) -> Iterator[Path]:
    """Yield an empty temporary file beside `path`, which replaces `path` in one step when the block ends.

    If the block raises, the temporary file is removed and `path` is left as it was. A symbolic link is
    followed. The folder must exist. When several processes write one path, the last to finish wins.

    The file keeps its permissions. A new one gets those of the file `like`, if that exists.
    """
    target = Path(path).expanduser().resolve()
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(path))
    if target.exists() and not target.is_file():
        raise OSError(f"{path} is a device or a pipe. Give the name of a regular file.")
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    model = next((each for each in (target, like) if each is not None and each.exists()), None)
    try:
        try:
            with Descriptor() as file:
                file.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if model else 0o666)
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        mode = partial.stat().st_mode  # Some writers, such as safetensors, make the file private.
        yield partial
        sync_file(partial)
        with suppress(OSError):
            if model is None:
                partial.chmod(mode)
            else:
                copy_permissions(model, partial)
        partial.replace(target)
    finally:
        with suppress(OSError):
            os.unlink(partial)
    sync_folder(target.parent)
