"""Times `status` on a large simulated job, and `attach` on hung jobs; counts what being watched costs.

    python -m benchmarks.live [status] [attach] [cost]

Each time is the whole command's, from its start to its exit, as a median with the longest of the runs.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import psutil

from tests.integration.outcomes import JOBS
from tests.support.processes import RANKUP, TORCHRUN, Process, free_port

PACED_JOB = Path(__file__).parents[1] / "tests" / "support" / "paced_job.py"
WINDOW = 15


def timed(command, runs):
    """The time in words, and each run's output."""
    times, outputs = [], []
    for _ in range(runs):
        began = time.monotonic()
        outputs.append(subprocess.run(list(map(str, command)), capture_output=True, text=True).stdout)
        times.append(time.monotonic() - began)
    return f"{statistics.median(times):.2f} s ({max(times):.2f})", outputs


def status(directory):
    print(f"| `rankup --version` | {timed([*RANKUP, '--version'], 9)[0]} |")
    for shape, nodes, per_node in (("scattered", 128, 8), ("stalled", 128, 8), ("stalled", 1024, 1)):
        command = (sys.executable, "-m", "tests.support.large_job", shape, nodes, per_node)
        with closing(Process(command, directory / "job")) as job:
            job.wait_for("ready")
            took, outputs = timed([*RANKUP, "status", job.pid], 9)
            assert all(f"1,024 ranks on {nodes:,} hosts" in each for each in outputs), outputs
            assert not any("unknown" in each for each in outputs), outputs
            print(f"| {shape}, {nodes} nodes | {took} |", flush=True)


def attach(directory):
    accelerate = (sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2")
    commands = {
        "torchrun": (*TORCHRUN, "--standalone", "--nproc-per-node=2", JOBS / "plain.py"),
        "Accelerate": (*accelerate, f"--main_process_port={free_port()}", JOBS / "with_accelerate.py"),
    }
    for name, command in commands.items():
        with closing(Process(command, directory / "job", env={"FAULT": "sleep"})) as job:
            job.wait_for("rank 1 sleeps")
            before = job.descendants()
            took, outputs = timed([*RANKUP, "attach", job.pid, "--json"], 5)
            for finding in (json.loads(each)["findings"][0] for each in outputs):
                assert (finding["ranks"], "`commit_fault`" in finding["summary"]) == ([1], True), finding
            assert job.descendants() == before
            assert all(each.status() == psutil.STATUS_SLEEPING for each in before)
            print(f"| {name} | {took} |", flush=True)


def cost(directory):
    """The processor time of the `rankup run` process, with all its threads."""
    telling = (f"--metrics-file={directory}/job.prom", "--on-event=true")
    for name, options in (("plain", ()), ("--metrics-file and --on-event", telling)):
        words = (
            "run",
            "--no-check",
            f"--run-dir={directory}",
            *options,
            "--nproc-per-node=2",
            PACED_JOB,
            "{}",
        )
        with closing(Process((*RANKUP, *words), directory / "job", cwd=directory)) as job:
            job.wait_for("is training", times=2)
            time.sleep(5)
            print(f"| {name} | {share_of_a_core(job.pid):.2%} |", flush=True)
            if options:
                with closing(Process((*RANKUP, "status", "--watch", job.pid), directory / "watch")):
                    print(f"| and status --watch | {share_of_a_core(job.pid):.2%} |", flush=True)


def share_of_a_core(pid):
    def nanoseconds():
        return sum(int(each.read_text().split()[0]) for each in Path(f"/proc/{pid}/task").glob("*/schedstat"))

    before = nanoseconds()
    time.sleep(WINDOW)
    return (nanoseconds() - before) / 1e9 / WINDOW


if __name__ == "__main__":
    parts = {part.__name__: part for part in (status, attach, cost)}
    for chosen in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as temporary:
            parts[chosen](Path(temporary))
