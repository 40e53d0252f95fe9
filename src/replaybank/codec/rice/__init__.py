"""The Rice codec, for shaded pictures: each byte is predicted, and the error is kept. See `frames`."""
