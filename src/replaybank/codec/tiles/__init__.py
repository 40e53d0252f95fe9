"""The tile codec, for 2D games in grey: dictionaries of tiles, and lists of changes. See `format`."""
