"""A job as plain data, whether it was seen live, in Flight Recorder dumps or in logs.

    spec, settings       what the user asked for
    stacks, collectives  frames of Python code; process groups and the operations on them
    snapshots, failures  where one rank stands; how a process failed
    hang                 why a job stands still
    nodes, attempts      who takes part, and each start of the ranks, each with its `lifecycle`
    state                all of that, as the one `JobState`
    events, fold         what happens to a live job, and how each thing changes its state

Nothing here reads a file or a clock. `rankup.diagnose` draws the conclusions, and `rankup.coordinator` acts.
"""
