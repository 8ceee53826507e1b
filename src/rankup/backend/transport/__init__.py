"""Moves bytes between two ranks.

A `Link` is an ordered byte stream that never blocks, over `tcp` or `shm`. Both kinds rest on a socket, so
one `poll` waits for any mix of them, and the death of a peer shows as the end of the stream. `exchange`
drives many transfers over many links at once. Nothing here knows about tensors.
"""
