"""One node's part of a job: it starts the ranks, observes them, and carries out what is decided.

    main           the rendezvous, signals and the final report, around the agent
    agent          the one event loop: events go to the coordinator, and actions come back
    diagnostician  the thread in which stacks and logs are read, beside that loop
    ras_client     what NCCL's RAS says of the job
    preparer       before an attempt: the `checks`, on the `main_thread`, since they block
    attempts       starts and ends each attempt's `worker_group`
    worker_group   one attempt's processes: a `tree` below a `subreaper`, with their `output`
    stopping       the one path by which they are stopped
    monitor        follows the `ranks` on its `roster`, which call the `rank_server` from `rankup.inprocess`
    environment    all that a job's environment gains
    directory      the run directory
    publisher      status, --on-event and --metrics-file, by way of `rankup.live`

Nothing here decides, and nothing on the loop may block: it can carry the job's store and relay too.
"""
