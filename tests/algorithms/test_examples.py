import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_prioritized_dqn(capsys):
    runpy.run_path(str(EXAMPLES / "prioritized_dqn.py"))["main"](["--steps", "24"])
    assert "24 transitions; beta has reached 1\n" in capsys.readouterr().out
