"""Frames to bytes and back. A frame is a matrix of bytes; nothing here knows of reinforcement learning."""
