"""Decides what a live job does next.

`policy.decide(state, now)` is pure: it reads no clock and no file, and returns one action. So its rules are
tested in milliseconds, and a job's `event_log` replays to the same decisions.

    policy      which of the others has the word, by the job's phase
    membership  which nodes make the next attempt, and whether it can start
    stalls      when to take snapshots, and what a hang calls for
    endings     when an attempt is over
    recovery    after a failure: restart, exclude a node, or stop
    resuming    what an attempt has resumed, and whether it may train from there
    checkpoints which are torn, and which rank saves after a fault
    contact     what it means that a node is out of reach
    outages     whether a running attempt waits for such a node, or gives it up
    fencing     when a node that is cut off holds its ranks still
    slow_ranks  when to sample the ranks, and whom to call slow
    reports     the report, from the state

Whatever reads stacks and logs is slow and may fail, so it runs beside the policy, and comes back as an event.

    diagnosis   what there is to run, on a copy of the state
    failures    from the processes that failed to the root cause

Node 0's `coordinator.Coordinator` decides for the whole job. Every other node has one too, which hears of its
own node alone, and acts only when node 0 cannot.
"""
