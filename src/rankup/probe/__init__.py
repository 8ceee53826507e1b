"""Runs rankup's own test ranks on one node, for the preflight and for `bench`.

A `runner.ProbeRunner` starts the `probe`, a child that imports torch once. For each `messages.ProbeTask` the
probe forks the node's ranks, so a second trial or backend costs no second import. Each rank runs the task's
program, reports how far it has got, and then waits to be killed: one that left would make its peers fail,
and hide who was first. What a result means, and how long to wait for it, is up to the caller.
"""
