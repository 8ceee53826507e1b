"""How well and how soon `rankup run` names a slow rank, and what the search costs.

    python -m benchmarks.slow_ranks [seeded] [places] [cost]

seeded  Each seed draws one job of real processes from tests/support/paced_job.py. Odd seeds have a slow
        rank. The jobs run side by side, so each is a noisy neighbour of the others.
places  A rank that is 30% slow under torchrun: on one host and on three, on Gloo and on simulated GPUs.
cost    rankup's processor time on a node of eight ranks.
"""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import json
import operator
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil

from rankup.coordinator import event_log
from rankup.coordinator.slow_ranks import FAST_ROUND
from rankup.job.events import Heartbeat
from rankup.job.fold_profiles import ROUND_PRICE
from tests.gpu.simulator import Machine, SimulatedNode, torch_releases
from tests.support.hosts import Network
from tests.support.paced_plan import Plan
from tests.support.processes import RANKUP, Process, free_port, rankup_on

# How long a job trains, from its start or from when a rank turns slow; and after the first warning.
SECONDS, AFTERWARDS = 60, 8
FLAGS = ("--no-check", "--report=report.json", "--run-dir=runs")
WARNING = "slow, which costs"


@dataclasses.dataclass(frozen=True)
class Outcome:
    plan: Plan
    named: set[int]
    # From when the rank turned slow until the first warning.
    seconds: float
    summary: str

    @property
    def is_right(self) -> bool:
        return self.named == {self.plan.slow_rank} - {-1}

    @property
    def says_where(self) -> bool:
        words = {"code": "`work`", "loader": "data loader", "gc": "garbage collection"}
        return words[self.plan.where] in self.summary


def draw(seed: int) -> Plan:
    dice = random.Random(seed)
    shape = dice.choice(["ddp", "ddp", "blocking", "grid", "pipeline", "pipeline"])
    plan = Plan(
        shape=shape,
        backend=dice.choice(["gloo", "gloo", "gloo", "rankup"]),
        ranks=4 if shape in ("grid", "pipeline") else dice.choice([2, 3, 4]),
        pipeline_groups=dice.random() < 0.5,
        imbalance=dice.choice([0, 0.2, 0.5]),
        step=dice.choice([0.1, 0.15, 0.25, 0.5]),
        jitter=dice.choice([0, 0.03, 0.1]),
        seed=seed,
        seconds=SECONDS,
        habit=dice.choice(["", "", "warm-up", "checkpoint", "evaluation"]),
        noisy=dice.random() < 0.4,
    )
    if seed % 2 == 0:
        stages = dice.choice([2, 4]) if shape == "pipeline" else 2
        return dataclasses.replace(plan, stages=stages)
    onset = dice.choice([0, 0, 15])
    plan = dataclasses.replace(
        plan,
        slow_rank=dice.randrange(plan.ranks),
        slowness=dice.choice([0.2, 0.2, 0.3, 0.5, 1.0]),
        where=dice.choice(["code", "code", "loader", "gc"]),
        onset=onset,
        seconds=onset + SECONDS,
    )
    if shape != "pipeline":
        return plan
    # The delay must hold the job up. It does not in a light stage, or while the last waits for its input.
    first_stage = plan.slow_rank // 2 * 2
    if plan.where == "code":
        return dataclasses.replace(plan, slow_rank=first_stage + 1)
    return dataclasses.replace(plan, slow_rank=first_stage, imbalance=0)


def start_forked(plan: Plan, directory: Path) -> Process:
    directory.mkdir()
    argv = [*RANKUP, "run", *FLAGS, f"--master-port={free_port()}", "--", sys.executable, *plan.words()]
    settings = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return Process(argv, directory / "job", cwd=directory, env=settings)


def wait_for(job: Process, text: str) -> float:
    """When `text` showed, or the job ended. It checks seldom, to leave the cores to the jobs."""
    while job.popen.poll() is None and text not in job.output:
        time.sleep(0.25)
    return time.monotonic()


def watch(job: Process, plan: Plan, directory: Path) -> Outcome:
    turns_slow = wait_for(job, "is training") + plan.onset
    seconds = wait_for(job, WARNING) - turns_slow
    with suppress(subprocess.TimeoutExpired):
        job.popen.wait(AFTERWARDS)  # a second rank gets its chance to be accused
    (directory / "stop").touch()
    assert job.wait() == 0, job.output
    warnings = json.loads((directory / "report.json").read_text())["warnings"]
    slow = [each for each in warnings if each["cause"] == "slow-rank"]
    named = {rank for each in slow for rank in each["ranks"]}
    return Outcome(plan, named, seconds, " ".join(each["summary"] for each in slow))


def seeded(root: Path, options: argparse.Namespace) -> None:
    began = time.monotonic()

    def play(turn: int, seed: int) -> Outcome:
        # Importing torch keeps a core busy, so the first jobs do not all start together.
        time.sleep(max(began + 4 * turn - time.monotonic(), 0))
        with closing(start_forked(plan := draw(seed), root / str(seed))) as job:
            outcome = watch(job, plan, root / str(seed))
        mark = "right" if outcome.is_right else f"WRONG {plan}"
        print(seed, mark, f"{outcome.seconds:.0f} s", outcome.summary, flush=True)
        return outcome

    with ThreadPoolExecutor(options.at_once) as pool:
        seeds = range(options.first_seed, options.first_seed + options.runs)
        outcomes = list(pool.map(play, range(options.runs), seeds))
    healthy = [each for each in outcomes if each.plan.slow_rank < 0]
    print(f"healthy jobs with an alarm: {sum(not each.is_right for each in healthy)} of {len(healthy)}")
    for slowness in sorted({each.plan.slowness for each in outcomes if each not in healthy}):
        slow = [each for each in outcomes if each not in healthy and each.plan.slowness == slowness]
        right = [each for each in slow if each.is_right]
        seconds = [each.seconds for each in right] or [0.0]
        print(
            f"{slowness:.0%} slow: {len(right)} of {len(slow)} named alone, "
            f"{sum(each.says_where for each in right)} with the right place, "
            f"in {statistics.median(seconds):.0f} s (median) and {max(seconds):.0f} s (longest)"
        )


def places(root: Path, _: argparse.Namespace) -> None:
    def play(count: int, release: str) -> None:
        plan = Plan(backend="nccl" if release else "gloo", ranks=3, slow_rank=1, jitter=0.03, seconds=SECONDS)
        (directory := root / f"hosts{count}-{release}").mkdir()
        with closing(Network(count, directory)) as network, ExitStack() as stack:
            jobs = []
            for number, host in enumerate(network.hosts):
                (home := directory / host.name).mkdir()
                node = SimulatedNode(host, Machine(3 // count), home / "gpus", release) if release else host
                place = [f"--nnodes={count}", f"--node-rank={number}", f"--nproc-per-node={3 // count}"]
                argv = [*rankup_on(node), "run", *FLAGS, *place, "--master-addr=node0", *plan.words()]
                jobs.append(stack.enter_context(closing(Process(argv, home / "job", node, cwd=home))))
            outcome = watch(jobs[0], plan, directory / "node0")
        where = f"{count} hosts, {f'NCCL of torch {release}' if release else 'Gloo'}"
        print(f"{where}: {outcome.named} in {outcome.seconds:.0f} s. {outcome.summary}", flush=True)

    with ThreadPoolExecutor(2) as pool:
        for release in ("", *torch_releases()):
            list(pool.map(play, (1, 3), [release] * 2))


def cost(root: Path, _: argparse.Namespace) -> None:
    with closing(start_forked(Plan(ranks=8, step=0.5, seconds=70), root / "cost")) as job:
        trains, readings = wait_for(job, "is training"), []
        while time.monotonic() < trains + 65:
            readings.append((time.monotonic(), *processor_time(job)))
            time.sleep(1)
        job.wait()
    _, entries = event_log.read(next(root.glob(f"cost/runs/**/{event_log.NAME}")))
    offset = next(each.what.clock - each.at for each in entries if isinstance(each.what, Heartbeat))
    starts = [each.at + offset for each in entries if getattr(each.what, "then_fast", False)]
    spent = {"in fast rounds": [], "between them": []}
    for before, after in itertools.pairwise(readings):
        is_fast = any(0 < after[0] - at < FAST_ROUND + 0.5 for at in starts)
        if before[0] > starts[0]:
            spent["in fast rounds" if is_fast else "between them"].append(
                list(map(operator.sub, after, before))
            )
    shares = []
    for title, rows in spent.items():
        seconds, agent, ranks = map(sum, zip(*rows, strict=True))
        print(f"{title}, {seconds:.0f} s: agent {agent / seconds:.2%}, all ranks {ranks / seconds:.2%}")
        shares.append((agent + ranks) / seconds)
    fast, routine = shares
    print(f"with all fast sampling allowed: {routine + (fast - routine) * FAST_ROUND / ROUND_PRICE:.2%}")


def processor_time(job: Process) -> tuple[float, float]:
    """Of rankup's own processes, and of its threads in the job's. torch gives all of its threads a name."""
    agent = ranks = 0.0
    for process in (psutil.Process(job.pid), *job.descendants()):
        is_the_jobs = process.cmdline()[1].endswith("paced_job.py")
        for thread in Path(f"/proc/{process.pid}/task").iterdir():
            seconds = int((thread / "schedstat").read_text().split()[0]) / 1e9
            if not is_the_jobs:
                agent += seconds
            elif int(thread.name) != process.pid and (thread / "comm").read_text().startswith("python"):
                ranks += seconds
    return agent, ranks


def main() -> None:
    parts = {part.__name__: part for part in (seeded, places, cost)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--first-seed", type=int, default=2000)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--at-once", type=int, default=12)
    parser.add_argument("--keep", type=Path, help="keep each job's output and events here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = options.keep or Path(scratch)
        root.mkdir(exist_ok=True)
        for name in options.parts:
            parts[name](root.absolute(), options)


if __name__ == "__main__":
    main()
