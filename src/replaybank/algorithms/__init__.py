"""SB3's off-policy algorithms, trained with prioritized replay."""
