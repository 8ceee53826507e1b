"""Measures a collective on any backend of torch.distributed, by the method of nccl-tests.

A `Plan` says what to measure. `ranks` has `rankup.probe` fork fresh ranks for each backend, so one that
hangs or crashes costs only its own column, and `sweep` joins their figures into a report. `worker` is the
program of a rank, and `cases` has each collective's buffers and right answers; only those two import torch.
"""

from rankup.bench.plan import Plan
from rankup.bench.sweep import bench

__all__ = ["Plan", "bench"]
