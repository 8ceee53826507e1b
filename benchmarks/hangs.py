"""Times the hang analysis on a simulated job with tensor-parallel groups of 8 and data-parallel groups.

    python -m benchmarks.hangs [--ranks 10000] [--runs 3]

The figures are CPU seconds. `benchmarks.coordinator` also counts what it takes to receive the snapshots.
"""

import argparse
import statistics
import time

from rankup.agent.rank_details import finished_kept
from rankup.diagnose.hangs import find_hang
from rankup.job.collectives import Collective, Group
from rankup.job.stacks import Frame
from rankup.job.state import JobState, RankSnapshot

FINISHED = 32
OWN_CODE = (Frame("/job/train.py", 30, "main"), Frame("/job/data.py", 18, "next_batch"))
WAITING = (OWN_CODE[0], Frame("/env/site-packages/torch/cuda/__init__.py", 1, "synchronize"))


def all_reduce(group, number=FINISHED // 2 + 1, state="scheduled", tensors="4096 float"):
    return Collective(group, number, "all_reduce", "nccl", state, "all_reduce", tensors, place="train.py:41")


def snapshot(rank, size, fault):
    tp, dp, culprit = f"tp{rank // 8}", f"dp{rank % 8}", size // 2
    calls = [all_reduce(group, n + 1, "completed") for n in range(FINISHED // 2) for group in (tp, dp)]
    del calls[: -finished_kept(size)]
    if fault == "late rank" and rank != culprit:
        calls.append(all_reduce(tp if rank // 8 == culprit // 8 else dp))
    elif fault == "mismatch":
        calls.append(all_reduce("0", 1, tensors="1 float" if rank == culprit else "4096 float"))
    elif fault == "one rank strays":
        calls.append(all_reduce(tp if rank == culprit else "0", FINISHED // 2 + 1 if rank == culprit else 1))
    elif fault == "ring of sends":
        calls.append(
            Collective(
                "0", 0, "send", "nccl", point_to_point=True, sends_to=((rank + 1) % size,), place="train.py:9"
            )
        )
    groups = {
        tp: Group("tp", ((rank - rank % 8, rank - rank % 8 + 8, 1),)),
        dp: Group("dp", ((rank % 8, size, 8),)),
    }
    frames = WAITING if calls[-1].pending else OWN_CODE
    return RankSnapshot(rank, f"node{rank // 8}", frames=frames, collectives=tuple(calls), groups=groups)


def cpu_seconds(function, *arguments):
    start = time.process_time()
    result = function(*arguments)
    return time.process_time() - start, result


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=10_000, help="a multiple of 8")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    for fault in ("late rank", "mismatch", "one rank strays", "ring of sends"):
        times = []
        for _ in range(options.runs):
            snapshots = [snapshot(rank, options.ranks, fault) for rank in range(options.ranks)]
            seconds, hang = cpu_seconds(find_hang, JobState.of(snapshots))
            times.append(seconds)
        finding = hang.finding
        print(f"{fault:16} {statistics.median(times):5.2f} s  {finding.cause}, {len(finding.ranks)} at fault")


if __name__ == "__main__":
    main()
