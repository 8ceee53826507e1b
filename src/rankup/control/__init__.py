"""How the nodes of a job talk, given only the master address and port.

The node on the master host *leads*: it listens on the master port (`port`), and the other nodes dial it
(`rendezvous`). What comes of that is a `plane.ControlPlane`, a star of `link`s that outlive their TCP
connections and carry typed `messages` as length-prefixed JSON (`framing`). Blocking code uses it through a
`cluster.Cluster`. The leader then either hands the port over to torch's store, keeping the connections, or
keeps it, to admit more nodes and to forward the store's and the backend's traffic (`relay`).
"""
