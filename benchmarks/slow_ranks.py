"""How often `rankup run` names a slow rank, and how often it accuses a healthy job.

    python -m benchmarks.slow_ranks [--first-seed 1000] [--runs 100] [--at-once 6] [--keep DIRECTORY]

Each seed draws one job of real processes from tests/support/paced_job.py. Odd seeds have a slow rank. The
jobs run side by side, so each is a noisy neighbour of the others.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support import paced_job
from tests.support.paced_job import Plan
from tests.support.processes import RANKUP, Process, eventually, free_port

# How long a job trains, from its start or from when a rank turns slow.
SECONDS = 40


@dataclasses.dataclass(frozen=True)
class Outcome:
    plan: Plan
    named: set[int]
    # From when the rank turned slow until the warning.
    seconds: float
    summary: str

    @property
    def is_right(self) -> bool:
        return self.named == {self.plan.slow_rank} - {-1}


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
    return dataclasses.replace(
        plan,
        # A light stage can be slow at no cost to the job, so in a pipeline it is the last.
        slow_rank=dice.choice([1, 3]) if shape == "pipeline" else dice.randrange(plan.ranks),
        slowness=dice.choice([0.2, 0.2, 0.3, 0.5, 1.0]),
        where=dice.choice(["code", "code", "loader", "gc"]),
        onset=onset,
        seconds=onset + SECONDS,
    )


def play(plan: Plan, directory: Path) -> Outcome:
    directory.mkdir()
    command = [sys.executable, paced_job.__file__, json.dumps(dataclasses.asdict(plan))]
    flags = ["--no-check", "--report=report.json", "--run-dir=runs", f"--master-port={free_port()}"]
    settings = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    job = Process([*RANKUP, "run", *flags, "--", *command], directory / "job", cwd=directory, env=settings)
    try:
        job.wait_for("is training")
        turns_slow = time.monotonic() + plan.onset
        eventually(lambda: time.sleep(0.2) or job.popen.poll() is not None or " slow, " in job.stderr)
        seconds = time.monotonic() - turns_slow
        (directory / "stop").touch()
        assert job.wait() == 0, job.output
    finally:
        job.close()
    warnings = json.loads((directory / "report.json").read_text())["warnings"]
    slow = [each for each in warnings if each["cause"] == "slow-rank"]
    named = {rank for each in slow for rank in each["ranks"]}
    outcome = Outcome(plan, named, seconds, " ".join(each["summary"] for each in slow))
    print(plan.seed, "right" if outcome.is_right else f"WRONG {plan}", outcome.summary, flush=True)
    return outcome


def says_where(outcome: Outcome) -> bool:
    words = {"code": "`work`", "loader": "data loader", "gc": "garbage collection"}
    return words[outcome.plan.where] in outcome.summary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--at-once", type=int, default=6)
    parser.add_argument("--keep", type=Path, help="keep each job's output and events here")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.runs)
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.at_once) as pool:
        root = options.keep or Path(scratch)
        root.mkdir(exist_ok=True)
        outcomes = list(pool.map(lambda seed: play(draw(seed), root / str(seed)), seeds))
    healthy = [each for each in outcomes if each.plan.slow_rank < 0]
    slow = [each for each in outcomes if each.plan.slow_rank >= 0]
    right = [each for each in slow if each.is_right]
    print(f"healthy jobs with an alarm: {sum(not each.is_right for each in healthy)} of {len(healthy)}")
    print(f"slow ranks named, alone: {len(right)} of {len(slow)}")
    print(f"with the right place: {sum(map(says_where, right))}")
    if seconds := [each.seconds for each in right]:
        print(f"seconds: median {statistics.median(seconds):.0f}, longest {max(seconds):.0f}")
        print(f"within 30 s: {sum(each <= 30 for each in seconds)}")


if __name__ == "__main__":
    main()
