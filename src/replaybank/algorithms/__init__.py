"""SB3's off-policy algorithms, trained with prioritized replay."""

from replaybank._extras import check_installed

check_installed("stable_baselines3", "sb3")
