import socket

import pytest


@pytest.fixture(autouse=True)
def datasets(tmp_path_factory, monkeypatch):
    """The folder of Minari's datasets."""
    folder = tmp_path_factory.mktemp("datasets")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(folder))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("used the network"))
    return folder
