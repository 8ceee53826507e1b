"""A job as plain data, whether it was seen live, in Flight Recorder dumps or in logs.

    stacks       frames of Python code
    collectives  process groups, and the operations that a rank has issued on them
    state        where each rank stands, and the whole job

Nothing here reads a file or a clock. `rankup.diagnose` draws the conclusions.
"""
