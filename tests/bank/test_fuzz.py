import subprocess
import sys

import pytest

from replaybank import Bank
from replaybank.disk import snapshot
from tests.bank.twin import World


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory needs Linux")
def test_changed_files_are_refused_or_safe():
    subprocess.run([sys.executable, "-m", "tests.bank.fuzz", "--rounds", "600"], check=True)


def test_discrete_actions_cannot_claim_to_be_scaled(tmp_path):
    path = tmp_path / "snapshot"
    World(9).play(3).bank.save(path)
    state = snapshot.read(path)
    state["bank"]["schema"]["action_scale"] = "sb3"
    snapshot.write(path, state)
    with pytest.raises(ValueError, match="the scale of its actions"):
        Bank.load(path)
