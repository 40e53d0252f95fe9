"""Joins a Ray cluster, or starts a local Ray that talks to nothing outside this machine."""

import os
import secrets
import shutil
import signal
import site
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType

from replaybank._extras import require

LOCAL_OPTIONS = {
    "address": "local",
    "include_dashboard": False,
    # Workers use the CPU. If Ray detected a TPU, it would ask the cloud metadata service about it.
    "num_gpus": 0,
    "resources": {"TPU": 0},
    # Chunks and weights only pass through the store. Ray's default is 30% of the machine's memory.
    "object_store_memory": 512 << 20,
}
_CONNECT_SECONDS = 10


def load_ray() -> ModuleType:
    return require("ray", "ray")


class Connection:
    """This process's connection to Ray, which closes when its last user is done."""

    def __init__(self) -> None:
        self._users = 0
        self._address: str | None = None
        self._undo = ExitStack()

    @contextmanager
    def use(self, address: str | None) -> Iterator[None]:
        """A connection that the program made itself is used as it is, and stays open."""
        if address is not None and not (isinstance(address, str) and address.strip()):
            raise ValueError(
                f'address must be "HOST:PORT", "auto", or None for a local Ray, not {address!r}.'
            )
        # Ray takes "local" to mean a new instance with its own defaults.
        address = None if address == "local" else address
        ray = load_ray()
        if not ray.is_initialized():
            self._undo.enter_context(_local_ray() if address is None else _cluster(address))
            self._address = address
        elif address not in (None, "auto", self._address, current := ray.get_runtime_context().gcs_address):
            raise ValueError(
                f"This process is already connected to the Ray at {current}, so it cannot join {address}. "
                "Leave out the address, or end that connection first."
            )
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                self._address = None
                self._undo.close()


CONNECTION = Connection()


@contextmanager
def loopback_settings() -> Iterator[None]:
    """A Ray that starts inside this block stays on 127.0.0.1. Stop it before the block ends.

    Turning off usage reports and the dashboard is not enough for that; the comments say what else it takes.
    """
    load_ray()
    from ray._private import ray_constants
    from ray._private.authentication_test_utils import reset_auth_token_state

    home = tempfile.mkdtemp(prefix="replaybank-ray-")
    # Without this file in its home folder, Ray asks the cloud metadata services where it is running.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
    variables = {
        **_home_variables(home),
        "PYTHONUSERBASE": site.getuserbase(),  # packages from `pip install --user` are found through HOME
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",  # Ray would report once that reporting is off
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, or 127.0.0.1 becomes the outside address
        # Other users of this machine can reach loopback. Left to itself, Ray would keep a token in ~/.ray.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    with ExitStack() as undo:
        # This process read the cluster variable when it imported Ray, and it caches the token.
        undo.enter_context(_replaced(ray_constants, "ENABLE_RAY_CLUSTER", False))
        undo.callback(reset_auth_token_state)
        undo.enter_context(_environment(variables))
        reset_auth_token_state()
        yield
    # Not after an error: a Ray whose start was interrupted may still be about to look for the file.
    shutil.rmtree(home)


@contextmanager
def _local_ray() -> Iterator[None]:
    from ray._private import services

    # A signal to our process group must not reach Ray's processes: when its object store goes, Ray ends this
    # process at once, with no time for a checkpoint. Only on Linux do they end with their parent regardless.
    spawn = partial(services.ConsolePopen, start_new_session=sys.platform == "linux")
    real_home = _home_variables(str(Path.home()))
    session = _session(**LOCAL_OPTIONS, runtime_env={"env_vars": real_home})
    # Only Ray's own processes keep the temporary home. This one and the workers see the real one.
    with loopback_settings(), _replaced(services, "ConsolePopen", spawn), session, _environment(real_home):
        yield


def _home_variables(folder: str) -> dict[str, str]:
    """Python finds `~` through USERPROFILE on Windows, and through HOME elsewhere."""
    return {"HOME": folder, "USERPROFILE": folder}


def _cluster(address: str) -> AbstractContextManager[None]:
    """Ray would keep trying a mistyped address for many minutes, so it is tried once here first."""
    from ray._private.services import canonicalize_bootstrap_address

    if "://" not in address:
        head = str(canonicalize_bootstrap_address(address))
        host, _, port = head.rpartition(":")
        try:
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        except OSError as error:
            raise ConnectionError(
                f"No Ray cluster answers at {head} ({error}). Give the address that `ray start --head` "
                "printed, or none to start a local Ray."
            ) from error
    return _session(address=address)


@contextmanager
def _session(**options: object) -> Iterator[None]:
    ray = load_ray()
    with _sigterm_restored(), _environment({}, "PYTHONBREAKPOINT"):  # Ray sets both, and leaves them
        try:
            # Ray turns SIGTERM into SystemExit, which closes the workers. A program's own handler wins.
            with _sigterm_restored(unless=signal.SIG_DFL):
                ray.init(logging_level="WARNING", **options)
            yield
        finally:
            with _sigterm_restored(unless=signal.SIG_DFL):
                ray.shutdown(wait_for_processes=True)


@contextmanager
def _sigterm_restored(unless: signal.Handlers | None = None) -> Iterator[None]:
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler not in (None, unless) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextmanager
def _replaced(module: ModuleType, name: str, value: object) -> Iterator[None]:
    before = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, before)


@contextmanager
def _environment(variables: Mapping[str, str], *also_restored: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in (*variables, *also_restored)}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
