"""The classes that SB3 sees: they translate between its arrays and samples and a bank."""

from replaybank._extras import check_installed

check_installed("stable_baselines3", "sb3")
