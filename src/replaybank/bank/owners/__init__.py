"""Rings and banks as their owners address them: by row, by the owner's own index, or as a shard."""
