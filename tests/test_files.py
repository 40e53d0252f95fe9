"""The atomic file writer, on file systems that refuse some of what it asks."""

import errno
import os
import stat
import struct
import subprocess
import sys
from textwrap import dedent

import numpy as np
import pytest

from replaybank import Bank
from replaybank._files import leftovers, replacing
from replaybank.disk import snapshot
from tests.bank import numbered


def refuse(monkeypatch, name, code, when=lambda *args: True):
    real = getattr(os, name)

    def refusing(*args, **kwargs):
        if when(*args):
            raise OSError(code, os.strerror(code))
        return real(*args, **kwargs)

    monkeypatch.setattr(os, name, refusing)


def is_folder(descriptor):
    return stat.S_ISDIR(os.fstat(descriptor).st_mode)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "file").write_text("old")
    return tmp_path / "file"


def test_the_file_changes_only_when_the_block_ends(path):
    with replacing(path) as partial:
        partial.write_text("new")
        assert path.read_text() == "old" and leftovers(path.parent) == [partial]
    assert path.read_text() == "new" and os.listdir(path.parent) == ["file"]


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
def test_all_that_a_kill_inside_safetensors_leaves_is_found(path):
    program = """
        import resource, signal, sys
        import numpy as np
        from safetensors.numpy import save_file
        from replaybank._files import replacing

        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # ends the process in mid-write
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        with replacing(sys.argv[1]) as partial:
            save_file({"array": np.zeros(100_000)}, partial)
    """
    assert subprocess.run([sys.executable, "-c", dedent(program), path], check=False).returncode < 0
    assert leftovers(path.parent) and set(leftovers(path.parent)) == set(path.parent.iterdir()) - {path}


def test_another_programs_temporary_file_is_no_leftover(tmp_path):
    (tmp_path / ".tmpAb12Cd").touch()
    assert leftovers(tmp_path) == []


def test_an_interrupted_write_leaves_the_old_file(path):
    with pytest.raises(KeyboardInterrupt), replacing(path) as partial:
        partial.write_text("new")
        raise KeyboardInterrupt
    assert path.read_text() == "old" and os.listdir(path.parent) == ["file"]


def test_a_disk_error_leaves_the_old_file(path, monkeypatch):
    refuse(monkeypatch, "fsync", errno.EIO)
    with pytest.raises(OSError, match="Input/output"), replacing(path) as partial:
        partial.write_text("new")
    assert path.read_text() == "old" and os.listdir(path.parent) == ["file"]


@pytest.mark.parametrize(
    "refusal",
    [
        ("fsync", errno.EINVAL, is_folder),
        ("fsync", errno.EACCES, is_folder),
        ("fsync", errno.ENOTSUP),
        ("chmod", errno.EPERM),
    ],
)
def test_a_snapshot_is_saved_where_fsync_or_chmod_is_refused(path, monkeypatch, refusal):
    refuse(monkeypatch, *refusal)
    snapshot.write(path, {"data": np.arange(3)})
    assert snapshot.read(path)["data"].tolist() == [0, 1, 2] and os.listdir(path.parent) == ["file"]


def test_a_link_is_followed_and_permissions_are_ordinary(path):
    ordinary = path.stat().st_mode
    (link := path.with_name("link")).symlink_to(path)
    with replacing(link) as partial:
        partial.write_text("new")
        partial.chmod(0o600)
    assert link.is_symlink() and path.read_text() == "new" and path.stat().st_mode == ordinary


@pytest.mark.parametrize("name", ["folder", "pipe", "missing/file"])
def test_a_path_that_cannot_be_a_file_is_named_in_the_error(tmp_path, name):
    (tmp_path / "folder").mkdir()
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError) as raised, replacing(tmp_path / name):
        pass
    assert str(tmp_path / name) in str(raised.value)
    assert sorted(os.listdir(tmp_path)) == ["folder", "pipe"]


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664, 0o400])
def test_a_save_keeps_the_files_mode(path, mode):
    path.chmod(mode)
    numbered.add(numbered.new(), 3).save(path)
    assert mode_of(path) == mode and len(Bank.load(path)) == 3


def test_what_will_replace_a_private_file_is_private_while_it_is_written(path):
    path.chmod(0o600)
    with replacing(path) as partial:
        assert mode_of(partial) == 0o600


@pytest.mark.skipif(os.name != "posix" or os.geteuid(), reason="only root can give a file away")
@pytest.mark.parametrize("may_chown", [True, False])
def test_a_file_keeps_its_owner_and_group_or_else_the_groups_rights_go(path, monkeypatch, may_chown):
    os.chown(path, 1234, 5678)
    path.chmod(0o664)
    if not may_chown:
        refuse(monkeypatch, "chown", errno.EPERM)
    snapshot.write(path, {"data": np.arange(3)})
    expected = (1234, 5678, 0o664) if may_chown else (os.geteuid(), os.getegid(), 0o644)
    assert (path.stat().st_uid, path.stat().st_gid, mode_of(path)) == expected


def test_a_file_keeps_its_access_list(path):
    """Without the list, the mode would give the whole group what one named user has."""
    owner, user, group, mask, others = 1, 2, 4, 16, 32
    entries = [(owner, 6, -1), (user, 4, 1234), (group, 0, -1), (mask, 4, -1), (others, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(path, "system.posix_acl_access", acl)
    except (AttributeError, OSError):
        pytest.skip("no POSIX access lists here")
    snapshot.write(path, {"data": np.arange(3)})
    assert os.getxattr(path, "system.posix_acl_access") == acl


@pytest.mark.skipif(os.name != "posix", reason="a bank on disk needs Linux or macOS")
def test_a_folder_whose_files_were_made_private_stays_so(tmp_path):
    numbered.add(numbered.new(tmp_path), 3).close()
    for path in (before := set(tmp_path.iterdir())):
        path.chmod(0o600)
    with Bank.open(tmp_path) as bank:
        numbered.update(bank, [0], 0)
        numbered.add(bank, 400)
    assert {path.suffix for path in set(tmp_path.iterdir()) - before} == {".piece", ".rows", ".spare"}
    assert set(map(mode_of, tmp_path.iterdir())) == {0o600}
