"""Pure functions from what is known of a job to findings. They read no file and no clock.

There is one analysis of hangs, `hangs.find_hang`, for a live job, for Flight Recorder dumps and for logs.

    activity  what a rank's stack shows: blocked on other ranks, or at work
    waits     the wait-for graph: who waits for whom
    cycles    the ranks of a deadlock
    mismatch  members that issued different collectives at one number
    hangs     from the graph to the ranks at fault, and whether the job may be ended
    wording   the sentences
    progress  each rank's phase and stack, for the report

There is also one rule for the `minority`, and one comparison of `hosts`, for the preflight and for logs.
`logs` and `dumps` make the reports of `explain`, and `merge` joins them.
"""
