"""The match codec: LZ77 over pixels, for colour frames and for scenes that scroll. See `format`."""
