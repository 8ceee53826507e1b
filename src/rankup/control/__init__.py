"""How the nodes of a job talk, given only the master address and port.

In the `rendezvous` node 0 is the `server`, at the master address and `port`, and any other node is a
`client`. What comes of that is a `plane.ControlPlane`, a star of `link`s that outlive their TCP
connections and carry typed `messages` as length-prefixed JSON (`framing`). Blocking code uses it through a
`cluster.Cluster`. Node 0 then either hands the port over to torch's store, keeping the connections, or
keeps it, to admit more nodes and to forward the store's and the backend's traffic (`relay`).
"""
