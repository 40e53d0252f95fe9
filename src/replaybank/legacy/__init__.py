"""Readers of the formats that earlier releases wrote. docs/formats.md specifies them."""
