"""Environment factories, Atari wrappers and vector back ends."""

from replaybank._extras import check_installed

check_installed("stable_baselines3", "sb3")
