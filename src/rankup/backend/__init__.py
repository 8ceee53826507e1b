"""The "rankup" backend of torch.distributed: collectives over shared memory and TCP.

From the top down:

- `collectives` has the methods that torch calls, on a `backend` or, up to torch 2.13, on a `group`.
  `operations` checks a call's tensors and picks its algorithm; `staging` and `cuda` turn tensors into flat
  host memory and back. `patches` lists what is changed in torch.
- `communicator` runs one collective at a time, in the order and the thread that `scheduler` gives it. With
  `repeats`, the C core does a call that it has seen before, from torch's arguments to the end.
- `algorithms` are written over byte ranges. Each begins by proving that all ranks made the same call, so
  the data that follows needs no framing.
- `transport` moves the bytes, and `bootstrap` finds the best way between two ranks.

Two processes that talk have one connection for all their groups, held by the `multiplexer`. An engine moves
its `frames` and matches the messages: the core's, or else `engine` and `matching`. The connection carries
each group's send and recv (`mailbox`), and through its `messenger` the traffic of `health`: who died, who
left, who is where. For its collectives a group has `links` of its own, as long as there are sockets to spare.

Importing this package imports nothing: `autoload` runs at every `import torch`.
"""
