"""Bridges to other frameworks. Each sits behind its own extra, and none imports another."""
