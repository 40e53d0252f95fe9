"""The ways in: checking steps, finding where episodes end, and handing the result to a ring or a recorder."""
