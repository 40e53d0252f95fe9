"""The lock that gives a folder one writer, on file systems with `flock` and without.

With `flock`, the system refuses the second writer, and frees the lock when the first dies. Without it, each
contender makes an empty file that is named after itself, and then gives way if it finds that of another
who may be alive. Of two contenders, at least one sees the other. One machine may have `flock` on a file
system where another has none, so a holder of the `flock` writes its name in the lock file, and looks for
those files too.
"""

import errno
import hashlib
import os
import re
import secrets
import socket
import sys
import weakref
from contextlib import suppress
from functools import cache
from pathlib import Path

from replaybank._files import Descriptor

_NO_FLOCK = {errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL}
_HOLDER = re.compile(
    r"(?P<host>[\w.-]*)-(?P<machine>[0-9a-f]{16})-(?P<pid>[0-9]{1,9})-(?P<start>[0-9]+)-(?P<inode>[0-9]+)"
    r"-[0-9a-f]{8}"
)
_locks: "weakref.WeakSet[Lock]" = weakref.WeakSet()


def _machine() -> str:
    """The same for processes that know each other's ids, which those of two containers do not."""
    facts = [socket.gethostname()]
    with suppress(OSError):
        facts += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _start_of(pid: int) -> str | None:
    """What tells a process from a later one with its id: "0" if unknown, and None if it has ended."""
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return None
    except PermissionError:  # It is another user's.
        pass
    try:
        state, *others = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return "0"
    return None if state == b"Z" else others[18].decode()


def _has_let_go(holder: re.Match[str], inode: int) -> bool:
    """Whether it has surely ended, or holds another lock file, of which this one is a copy."""
    if holder["machine"] != _machine():
        return False
    return int(holder["inode"]) != inode or _start_of(int(holder["pid"])) not in (holder["start"], "0")


def _holders(path: Path) -> dict[Path, re.Match[str]]:
    prefix = f"{path.name}."
    found = {
        each: _HOLDER.fullmatch(each.name.removeprefix(prefix)) for each in path.parent.glob(f"{prefix}*")
    }
    return {each: holder for each, holder in found.items() if holder}


def lock_files(path: Path) -> list[Path]:
    """The lock file `path`, and those that its holders have made beside it."""
    return [path, *_holders(path)]


def _system_lock(descriptor: int) -> bool:
    """Take it, or raise a bare BlockingIOError. False means that the file system has none."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        raise BlockingIOError from None
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        return False
    return True


def _forget_inherited_locks() -> None:
    for lock in list(_locks):
        lock.forget()


@cache
def _watch_forks() -> None:
    # A child's copy of the descriptor would keep the lock held after its holder had died.
    os.register_at_fork(after_in_child=_forget_inherited_locks)


class Lock:
    """Held by one object at a time, until it is released or dropped, or its process dies.

    A forked child does not hold it. The folder of `path` must exist.
    """

    _own_file: Path | None = None
    _is_signed = False  # the lock file has this holder's name in it

    def __init__(self, path: Path) -> None:
        self._file = Descriptor()
        self.path = path
        self.is_held = False

    def take(self) -> None:
        """:raises BlockingIOError: if another holds it. Its text is empty, or a sentence for the user."""
        try:
            has_flock = _system_lock(self._file.open(self.path, os.O_RDWR | os.O_CREAT))
            if sys.platform != "win32":
                _watch_forks()
                _locks.add(self)
                self._sign(has_flock)
                self._refuse_other_holders(has_flock)
            self.is_held = True
        except BaseException:
            self.release()
            raise

    def _sign(self, has_flock: bool) -> None:
        host = re.sub(r"[^A-Za-z0-9.-]", "_", socket.gethostname())[:64]
        inode = os.fstat(self._file.number).st_ino
        name = f"{host}-{_machine()}-{os.getpid()}-{_start_of(os.getpid())}-{inode}-{secrets.token_hex(4)}"
        if has_flock:
            self._is_signed = True
            with suppress(OSError):  # A folder on a full disk still opens.
                os.ftruncate(self._file.number, 0)
                self._file.write_at(0, memoryview(name.encode()))
        else:
            self._own_file = self.path.with_name(f"{self.path.name}.{name}")
            self._own_file.touch(exist_ok=False)

    def _refuse_other_holders(self, has_flock: bool) -> None:
        holders = _holders(self.path)
        if not has_flock and (signed := _HOLDER.fullmatch(self.path.read_text(errors="replace"))):
            holders[self.path] = signed
        for path, holder in holders.items():
            if path == self._own_file:
                continue
            if not _has_let_go(holder, os.fstat(self._file.number).st_ino):
                raise BlockingIOError(
                    f"It is process {holder['pid']} on {holder['host']}. The file system has no locks, so if "
                    f"that process has ended, delete {path}."
                )
            if path != self.path:
                path.unlink(missing_ok=True)

    def is_deleted(self) -> bool:
        """A quick check, which misses a folder that was only moved."""
        return not os.fstat(self._file.number).st_nlink

    def is_lost(self) -> bool:
        """Whether the lock's files were deleted, moved or replaced. An open file's inode is never reused."""
        try:
            if self._own_file is not None:
                self._own_file.stat()
            return not os.path.samestat(os.fstat(self._file.number), os.stat(self.path))
        except (FileNotFoundError, NotADirectoryError):
            return True

    def forget(self) -> None:
        """Stop holding it here, and change no file."""
        self.is_held = False
        self._is_signed = False
        self._own_file = None
        self._file.close()

    def release(self) -> None:
        """It does nothing if the lock is not held."""
        self.is_held = False
        if self._is_signed or self._own_file:
            with suppress(OSError):
                if self._own_file:
                    self._own_file.unlink()
                else:
                    os.ftruncate(self._file.number, 0)
        self.forget()

    def __del__(self) -> None:
        if self._is_signed or self._own_file:
            self.release()
