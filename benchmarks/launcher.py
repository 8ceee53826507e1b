"""`rankup run` beside torchrun: seconds to a root cause, lines printed, and what a healthy job pays.

    python -m benchmarks.launcher [faults] [mismatch] [healthy] [rendezvous]

It needs the test hosts, so run it as root from the repository's root, with nothing else running.
"""

from __future__ import annotations

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

from rankup.control.rendezvous import assemble
from rankup.job.spec import JobSpec
from tests.support.hosts import Network
from tests.support.processes import RANKUP, TORCHRUN, Process, eventually, free_port
from tests.support.runs import FAULTY_JOB

STALL_AFTER = 5
# How long torchrun is given before it counts as silent.
SILENCE = 15
# The job's arguments, the right cause and ranks, and the first words of rankup's answer.
FAULTS = {
    "a rank raises": (["raise"], "user-exception", [1], "rankup: failed"),
    "a rank is killed": (["kill"], "job-killed", [1], "rankup: failed"),
    "a rank is stopped": (["stop"], "rank-stalled", [1], "rankup: no progress"),
    "a rank sleeps in its loader": (["sleep"], "rank-stalled", [1], "rankup: no progress"),
    "an extra barrier": (["barrier"], "collective-mismatch", [1], "rankup: failed"),
    "a cut link": (["none", 0, 10**9], "peer-unreachable", [1], "rankup: no progress"),
    "a missing node": (["none"], "rank-missing", [2], "rankup: waiting for node 2"),
    "a duplicate node rank": (["none"], "rank-missing", [0], "rankup: failed"),
}
STEP_JOB = """
import statistics, sys, threading, time, psutil, torch, torch.distributed as dist

def spent_on_watching():
    "Processor seconds of the agent, and of its thread in this rank."
    threads = sys._current_frames().keys() - {threading.get_ident()}
    agents = [each for each in psutil.Process().parents() if "rankup" in each.cmdline()]
    inside = sum(time.clock_gettime(time.pthread_getcpuclockid(each)) for each in threads)
    return inside + sum(sum(each.cpu_times()[:2]) for each in agents)

dist.init_process_group("gloo")
layers = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
model = torch.nn.parallel.DistributedDataParallel(layers)
optimizer, batch, times = torch.optim.SGD(model.parameters(), lr=0.01), torch.randn(256, 256), []
for step in range(600):
    if step == 50:
        before = spent_on_watching()
    start = time.perf_counter()
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
    times.append(time.perf_counter() - start)
if dist.get_rank() == 0:
    print(statistics.fmean(times[50:]), (spent_on_watching() - before) / sum(times[50:]))
dist.barrier()
# Gloo aborts the process if its thread is still letting go of the last call when Python exits.
time.sleep(0.05)
dist.destroy_process_group()
"""
LATE_MISMATCH = """
import os, sys, time, torch, torch.distributed as dist

dist.init_process_group("gloo")
for step in range(10**6):
    time.sleep(0.05)
    if step == int(sys.argv[1]) and dist.get_rank() == 3:
        print(f"fault at {time.time()}", flush=True)
        dist.barrier()
    dist.all_reduce(torch.ones(4))
"""


def try_fault(name: str, ours: bool, directory: Path) -> str:
    arguments, cause, ranks, first_words = FAULTS[name]
    network = Network(2, directory)
    started, nodes = time.time(), []
    for index, host in enumerate(network.hosts):
        patience = [f"--stall-after={STALL_AFTER}", f"--kill-after={STALL_AFTER + 6}", "--join-timeout=6"]
        launcher = [*RANKUP, "run", *patience, f"--report={directory}/{index}.json"] if ours else TORCHRUN
        place = [
            f"--nnodes={3 if 'missing' in name else 2}",
            f"--node-rank={0 if 'duplicate' in name else index}",
        ]
        argv = [*launcher, *place, "--master-addr=node0", FAULTY_JOB, *arguments]
        nodes.append(Process(argv, directory / f"node{index}", host, cwd=directory))
    try:
        if name == "a cut link":
            nodes[1].wait_for("is training")
            network.hosts[1].sh("ip link set eth0 down")
            started = time.time()
        elif arguments != ["none"]:
            started = float(eventually(lambda: re.search(r"fault at (\S+)\n", nodes[1].stdout))[1])

        def answered() -> bool:
            return all(
                first_words in node.stderr if ours else node.popen.poll() is not None for node in nodes
            )

        eventually(lambda: answered() or time.time() > started + SILENCE)
        seconds = f"{time.time() - started:.1f} s" if answered() else "silent"
        if not ours:
            return f"{seconds} | {sum(node.stderr.count(chr(10)) for node in nodes)}"
        lines = []
        for index, node in enumerate(nodes):
            node.wait()
            finding = json.loads((directory / f"{index}.json").read_text())["findings"][0]
            if (finding["cause"], finding["ranks"]) != (cause, ranks):
                return f"WRONG: {finding['summary']} | -"
            lines.append(node.stderr.count("\n") - finding["traceback"].count("\n"))
        return f"{seconds} | {max(lines)}"
    finally:
        for each in (*nodes, network):
            each.close()


def faults(directory: Path) -> None:
    print("| Fault | rankup | lines a host | torchrun ends | lines in all |\n|---|---|---|---|---|")
    for name in FAULTS:
        print(
            f"| {name} | {try_fault(name, True, directory)} | {try_fault(name, False, directory)} |",
            flush=True,
        )


def mismatch(directory: Path) -> None:
    """With default settings, and so late that most ranks are no longer asked at every heartbeat."""
    (directory / "mismatch.py").write_text(LATE_MISMATCH)
    times = []
    for step in range(280, 400, 24):
        with ExitStack() as stack:
            hosts, nodes = stack.enter_context(closing(Network(2, directory))).hosts, []
            for index, host in enumerate(hosts):
                place = ("--nnodes=2", f"--node-rank={index}", "--nproc-per-node=2", "--master-addr=node0")
                argv = [*RANKUP, "run", *place, "mismatch.py", step]
                nodes.append(Process(argv, directory / host.name, host, cwd=directory))
                stack.callback(nodes[-1].close)
            for node in nodes:
                node.wait_for("failed: collective-mismatch (certain; rank 3 ")
            times.append(time.time() - float(re.search(r"fault at (\S+)\n", nodes[1].stdout)[1]))
    print(f"a mismatch: {statistics.median(times):.1f} s ({min(times):.1f} to {max(times):.1f})", flush=True)


def healthy(directory: Path) -> None:
    launchers = {"torchrun": TORCHRUN, "rankup": (*RANKUP, "run")}
    (directory / "steps.py").write_text(STEP_JOB)

    def run(name: str, *job: object) -> tuple[float, str]:
        start = time.perf_counter()
        argv = [*launchers[name], "--nproc-per-node=2", *map(str, job)]
        done = subprocess.run(argv, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return time.perf_counter() - start, done.stdout

    run("rankup", FAULTY_JOB, "none")
    # Steps vary by more than monitoring could cost, so its processor time is measured too.
    shares = []

    def mean_step(name: str) -> float:
        seconds, share = map(float, run(name, directory / "steps.py")[1].split())
        shares.append(share)
        return 1000 * seconds

    measures = {"total time, s": lambda name: run(name, FAULTY_JOB, "none")[0], "mean step, ms": mean_step}
    for title, measure in measures.items():
        rounds = [[measure(name) for name in launchers] for _ in range(7)]
        theirs, ours = map(statistics.median, zip(*rounds, strict=True))
        spread = [each[0] for each in rounds]
        print(
            f"{title}: torchrun {theirs:.3f} ({min(spread):.3f} to {max(spread):.3f}), "
            f"rankup {ours:.3f}, ratio {ours / theirs:.3f}",
            flush=True,
        )
    print(f"monitoring took at most {max(shares):.2%} of one core")


def rendezvous(_: Path, count: int = 256) -> None:
    port, start = free_port(), time.perf_counter()
    with ThreadPoolExecutor(count) as pool:
        specs = [JobSpec(count, node_rank=rank, nproc=8, master_port=port) for rank in range(count)]
        clusters = list(pool.map(lambda spec: assemble(spec, print), specs))
        print(f"rendezvous of {count} nodes: {time.perf_counter() - start:.2f} s")
        list(pool.map(lambda cluster: cluster.close(), clusters))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (faults, mismatch, healthy, rendezvous)}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(XDG_STATE_HOME=scratch, XDG_CACHE_HOME=scratch, OMP_NUM_THREADS="1")
        for name in sys.argv[1:] or parts:
            parts[name](Path(scratch))
