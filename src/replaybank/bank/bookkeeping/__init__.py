"""What a ring knows besides its steps: its episodes and their metas, its streams, and its recorders."""
