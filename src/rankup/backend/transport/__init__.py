"""Moves bytes between two ranks.

A `PeerLink` is an ordered byte stream that never blocks: `tcp`, `shm`, or a `lane` of a shared connection.
Each has a descriptor, so one `poll` waits for any mix of them, and a peer's death shows as the end of the
stream. `exchange` drives many transfers over many links at once. `schedule` has the C core do the same, over
a `channel`: TCP, or its own form of shared memory. Nothing here knows about tensors.
"""
