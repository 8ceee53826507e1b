"""Finds the ranks of a new group, and connects two of them.

`rendezvous` collects each rank's endpoint through torch's store. The `dialler` races the ways to a peer:
shared memory, TCP to each of the `addresses` from either side, and the relay. A connection counts only when
it has passed the `handshake`. A process listens only while one of its groups may still need a link.
"""
