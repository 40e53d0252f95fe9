"""progress.csv across a kill."""

from replaybank.runs.logs import ProgressFile


def test_a_resumed_log_keeps_the_rows_up_to_the_checkpoint(tmp_path):
    path = tmp_path / "progress.csv"
    path.write_text("time/total_timesteps,a\n10,1\n20,2\n30,3\n4")
    ProgressFile(path, 20).write({"a": 5, "b": 6}, {"a": ("",), "b": ("",)}, 25)
    assert path.read_text() == "time/total_timesteps,a,b\n10,1,\n20,2,\n25,5,6\n"
