"""The classes that SB3 sees: thin shells over the one observation store."""
