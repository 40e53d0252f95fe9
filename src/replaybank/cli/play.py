"""`replaybank play`."""

import argparse
from pathlib import Path
from typing import Any

from replaybank._extras import require
from replaybank.cli import display, evaluate, options
from replaybank.cli.display import user_errors
from replaybank.runs.folder import refuse_links


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "play",
        help="record a video of a run's agent",
        description="Write a video of whole episodes, in the environment's own colour rendering.",
        epilog="Example: replaybank play runs/CartPole-v1-dqn-1 --out cartpole.gif",
    )
    parser.set_defaults(run=run)
    options.add_agent(parser, episodes=1)
    add = parser.add_argument
    add("--out", type=Path, metavar="FILE", help="an .mp4 or .gif file (default: play.mp4 in the run folder)")
    add("--fps", type=float, metavar="N", help="frames a second (default: the environment's own speed)")


def run(arguments: argparse.Namespace) -> None:
    options.check_sb3_extra()
    out = arguments.out or arguments.folder / "play.mp4"
    options.check_suffix("--out", out, ".mp4", ".gif")
    options.check_range("--fps", arguments.fps, 0.1, 1000)
    with display.stdout_kept_for_json(arguments.json), user_errors(ValueError):
        require("imageio_ffmpeg", "video")
        if arguments.out is None:
            refuse_links(out)
        with evaluate.open_agent(arguments) as (settings, agent, seed):
            from replaybank.runs.policies import video

            scores = video.record(
                settings, agent, out, arguments.episodes, seed, arguments.fps, arguments.max_game_steps
            )
    if arguments.json:
        display.say_json(evaluate.figures(agent, seed, scores) | {"video": str(out)})
    else:
        display.table([evaluate.model_row(agent), ("Score", display.scores(scores)), ("Video", str(out))])
