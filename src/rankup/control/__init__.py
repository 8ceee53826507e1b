"""How the nodes of a job talk, given only the master address and port.

The node on the master host *leads*: it listens on the master port (`port`), and the other nodes dial it
(`rendezvous`). What comes of that is a `Cluster`, a star of TCP connections that carry length-prefixed JSON
(`framing`). The leader then either hands the port over to torch's store, keeping the connections, or
keeps it and forwards the store's and the backend's traffic through it (`relay`).
"""
