"""What `rankup run` tells the world about a job. All of it is read from the one `JobState` and its entries.

    status, overview     a job's status as data, and how it follows from the state
    server, client       the two ends of `rankup status`
    notifications, hook  the events of --on-event, and the command that gets them
    metrics              --metrics-file
    termination          Kubernetes' termination message
    history, places      past runs, from their run directories

Nothing here changes the state or talks to a rank. What can block runs on a thread that nobody waits long for.
"""
