"""Pure functions from what is known of a job to findings. They read no file and no clock.

There is one analysis of hangs, `hangs.find_hang`, for a live job, for Flight Recorder dumps and for logs.

    activity  what a rank's stack shows: blocked on other ranks, or at work
    waits     the wait-for graph: who waits for whom
    cycles    the ranks of a deadlock
    mismatch  members that issued different collectives at one number
    hangs     from the graph to the ranks at fault, and whether the job may be ended
    wording   the sentences
    progress  each rank's phase and stack, for the report

There is one ranking of failures, in `logs`. `live` gives it a running job's, and adds what snapshots show.

The preflight, logs and live jobs share one rule each for the `minority`, for `hosts` that differ, for a `p2p`
hang, and for the end that `pairs` of hosts have in common.
`logs` and `dumps` make the reports of `explain`, and `merge` joins them.
"""
