"""Connects every pair of ranks of a new group.

`roster` collects each rank's card through torch's store. `mesh` then races the ways between each pair:
shared memory, TCP to each of the `addresses` from either side, and the relay. A connection counts only
when it has passed the `handshake`. The listeners are closed as soon as the group stands.
"""
