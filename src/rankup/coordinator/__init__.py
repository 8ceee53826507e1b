"""Decides what a live job does next.

`policy.decide(state, now)` is pure: it reads no clock and no file, and returns one action. So its rules are
tested in milliseconds, and a job's `event_log` replays to the same decisions.

    policy      which of the others has the word, by the job's phase
    seating     which nodes make the next attempt, and whether it can start
    stalls      when to take snapshots, and what a hang calls for
    endings     when an attempt is over
    failures    from the processes that failed to the root cause
    recovery    after a failure: restart, exclude a node, or stop
    contact     what it means that a node is out of reach
    slow_ranks  when to sample the ranks, and whom to call slow
    reports     the report, from the state

Node 0's `coordinator.Coordinator` decides for the whole job. Every other node has one too, which hears of its
own node alone, and acts only when node 0 cannot.
"""
