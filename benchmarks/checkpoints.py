"""What resuming and saving at a fault cost and gain, beside torchrun; and a soak of faults at random moments.

    python -m benchmarks.checkpoints speed [--rounds 2]
    python -m benchmarks.checkpoints soak [--faults 100] [--seed 1]

Run it from the repository's root. The soak needs transformers.
"""

import argparse
import contextlib
import itertools
import json
import os
import re
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from random import Random

from tests.checkpoints.support import ENV, JOBS, command, undisturbed, weights
from tests.support.processes import RANKUP, TORCHRUN, Process, eventually, free_port

STEP = re.compile(r"step (\d+) at (\S+)\n")
PACE, EVERY = 0.2, 500
# A fault comes half-way between two checkpoints, on average.
FAULT_AT = EVERY // 2
LAUNCHERS = {
    "torchrun": (*TORCHRUN, "--max-restarts=1"),
    "--recover": (*RANKUP, "run", "--no-check", "--recover"),
    "--jit-checkpoint": (*RANKUP, "run", "--no-check", "--jit-checkpoint"),
}


@contextlib.contextmanager
def started(launcher, *words, faults=""):
    # Without a fresh store, torchrun's restarted ranks can read their predecessors' addresses.
    env = {**ENV, "TIMES": "1", "FAULTS": faults, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with tempfile.TemporaryDirectory() as name:
        argv = [*LAUNCHERS[launcher], "--nproc-per-node=2", f"--master-port={free_port()}", JOBS / "loop.py"]
        with contextlib.closing(Process([*argv, *words], Path(name, "job"), None, env, name)) as job:
            yield job


def step_times(launcher):
    """Once the start is over, and with it the import of the launcher that stands by."""
    with started(launcher, f"--pace={PACE}", "--steps=45", f"--every={EVERY}") as job:
        assert job.wait() == 0, job.output
        times = [float(at) for _, at in STEP.findall(job.stdout)][15:]
    return [after - before for before, after in itertools.pairwise(times)]


def seconds_until_back(launcher):
    """From a crash until the step that it struck is done. The steps before the crash are not paced."""
    words = (f"--pace={PACE}", f"--pace-from={EVERY + FAULT_AT - 25}", "--steps=9999", f"--every={EVERY}")
    step = EVERY + FAULT_AT
    with started(launcher, *words, faults=f"kill:1:{step}:backward") as job:
        eventually(lambda: f"step {step + 1} at" in job.stdout or job.popen.poll() is not None, timeout=900)
        back = re.search(rf"step {step} at (\S+)\n", job.stdout)
        assert back, job.stderr
        return float(back[1]) - float(re.search(r"fault \S+ at (\S+)", job.stdout)[1])


def speed(options):
    rounds = [
        {name: statistics.median(step_times(name)) for name in LAUNCHERS} for _ in range(options.rounds)
    ]
    for name in LAUNCHERS:
        each = ", ".join(f"{1000 * times[name]:.2f}" for times in rounds)
        ratio = statistics.mean(times[name] / times["torchrun"] for times in rounds)
        print(f"step  {name:17} {each} ms  {ratio:.4f} of torchrun", flush=True)
    theirs, ours = seconds_until_back("torchrun"), seconds_until_back("--jit-checkpoint")
    print(f"back  torchrun {theirs:.1f} s, --jit-checkpoint {ours:.1f} s: {ours / theirs:.2f} of torchrun")


def soak(options):
    """Either rank is killed or stopped, whatever it is doing."""
    random, script = Random(options.seed), ("with_trainer.py", "--accumulate=2", "--keep=1", "--every=10")
    flags = ("--no-check", "--jit-checkpoint", f"--max-restarts={2 * options.faults}", "--report=report.json")
    with tempfile.TemporaryDirectory() as name:
        words = command(*script, f"--steps={(steps := 25 * options.faults + 50)}", "--pace=0.02")
        argv = [*RANKUP, "run", *flags, "--stall-after=2", "--kill-after=10", "--", *words]
        with contextlib.closing(Process(argv, Path(name, "job"), None, {**ENV, "TIMES": "1"}, name)) as job:
            for number in range(1, options.faults + 1):
                pids = eventually(lambda number=number: _training_ranks(job, number))
                time.sleep(random.uniform(0.1, 0.8))
                os.kill(random.choice(pids), signal.SIGSTOP if number % 10 == 0 else signal.SIGKILL)
                print(f"fault {number} of {options.faults}", file=sys.stderr, flush=True)
            status, output = job.wait(900), job.output
        attempts = json.loads(Path(name, "report.json").read_text())["attempts"][:-1]
    options.log.write_text(output)
    lost = [each["steps_lost"] for each in attempts]
    print(f"status {status}; {len(attempts)} faults; steps lost: {dict(Counter(lost))}")
    print(f"{sum(each in (0, 1) for each in lost)} lose at most one step")
    endings = (re.sub(r"\S*\d\S*", "N", each["decision"].partition(". ")[2]) for each in attempts)
    for ending, count in Counter(endings).most_common():
        print(f"{count:4}  {ending}")
    is_right = weights(output) == undisturbed(*script[:-1], f"--steps={steps}", f"--every={steps}")
    print(f"the final weights are {'those' if is_right else 'NOT those'} of an undisturbed run")


def _training_ranks(job, attempt):
    """Their pids, once this attempt has taken a step. The first attempt must have saved too."""
    assert job.popen.poll() is None, job.output[-3000:]
    pids = re.findall(r"trains as process (\d+)\n", job.stdout)[2 * (attempt - 1) :]
    return len(pids) == 2 and "step 11 at" in job.stdout and list(map(int, pids))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["speed", "soak"])
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--log", type=Path, default=Path(os.devnull), help="keep the soak's output here")
    arguments = parser.parse_args()
    {"speed": speed, "soak": soak}[arguments.what](arguments)
