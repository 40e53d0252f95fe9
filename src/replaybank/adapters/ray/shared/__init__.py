"""`SharedBank`. A chunk goes from a `writer` to its shard's `inbox`, and from there the `feed` takes it into
the `shard`'s bank. The `hub` knows who is alive, and sees no chunks but the last of a dropped writer.
"""
