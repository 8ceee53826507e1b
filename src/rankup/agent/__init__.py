"""Supervises a job: start, watch, conclude, clean up.

On each node `job` holds the rendezvous and the preflight, and hands over to a `supervisor`. That starts
the launcher below a `subreaper`, which ends everything if the supervisor dies. Every Python process of the
job loads `inside`; those that are ranks call the node's `watch`, which passes their `output` on and
asks them how far they are. What a node sees goes to the leader's `judge`, whose verdict all nodes print.
"""
