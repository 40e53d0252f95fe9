"""Readers of the formats that earlier releases wrote. docs/internals.md specifies them."""
