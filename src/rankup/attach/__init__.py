"""Reads, from outside, a job that was started without rankup. It injects no code and signals nothing.

jobs      the jobs of this host, and their ranks, from the process table
pyspy     stacks, read from a process's memory without pausing it
observe   from a few seconds of stacks to where a rank stands, and whether it moves
ras       NCCL's own account of the collectives that each rank has launched
dumps     the Flight Recorder dumps that the ranks have left
examine   all of these as snapshots, which `rankup.diagnose.attached` turns into the report
"""
