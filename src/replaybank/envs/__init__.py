"""Environment factories, Atari wrappers and vector back ends."""
