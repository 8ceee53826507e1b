"""What the preflight costs a healthy job, beside torchrun, and how long a repair takes.

    python -m benchmarks.preflight [healthy] [repairs] [scale] [--rounds N]

`repairs` and `scale` make test hosts, and so need root.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from tests.preflight import faults
from tests.support.hosts import Network
from tests.support.processes import RANKUP, TORCHRUN

TRAIN = Path(faults.__file__).with_name("train.py")


def timed(commands, cache, env=None):
    """Seconds until all `commands` have ended, and their exit statuses."""
    env = {**os.environ, "XDG_CACHE_HOME": str(cache), "XDG_STATE_HOME": str(cache), **(env or {})}
    started = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    processes = [subprocess.Popen([str(word) for word in command], env=env, **quiet) for command in commands]
    statuses = {process.wait(120) for process in processes}
    return time.perf_counter() - started, statuses


def healthy(directory, rounds):
    job = ("--standalone", "--nproc-per-node", 2, TRAIN)
    # In this order, so that the repeat finds what the first run has cached.
    commands = {
        "torchrun": (*TORCHRUN, *job),
        "rankup run --no-check": (*RANKUP, "run", "--no-check", *job),
        "rankup run, first time": (*RANKUP, "run", *job),
        "rankup run, repeated": (*RANKUP, "run", *job),
    }
    times = {name: [] for name in commands}
    for number in range(rounds):
        for name, command in commands.items():
            seconds, statuses = timed([command], directory / f"healthy-{number}")
            assert statuses == {0}, f"{name} failed"
            times[name].append(seconds)
    peer = statistics.median(times["torchrun"])
    print(f"{'healthy job, 2 ranks':<28}{'median s':>9}{'range':>13}{'extra s':>9}{'ratio':>7}")
    for name, each in times.items():
        median, spread = statistics.median(each), f"{min(each):.2f}-{max(each):.2f}"
        print(f"{name:<28}{median:>9.2f}{spread:>13}{median - peer:>9.2f}{median / peer:>7.2f}")


def check_hosts(directory, count, fault, *flags):
    """`rankup check` does all that `run` does before a job, the search included."""
    directory = Path(tempfile.mkdtemp(dir=directory))
    network = Network(count, directory)
    try:
        env = fault(network.hosts)
        spec = ("--nnodes", count, "--master-addr", "node0", "--master-port", faults.MASTER_PORT)
        commands = [
            host.command(
                *RANKUP, "check", *spec, "--node-rank", index, *flags, "--report", directory / f"{index}.json"
            )
            for index, host in enumerate(network.hosts)
        ]
        seconds, _ = timed(commands, directory, env)
    finally:
        network.close()
    return seconds, json.loads((directory / "0.json").read_text())


def repairs(directory, rounds):
    def healthy_hosts(hosts):
        return None

    cases = {healthy_hosts: 2, **{fault: count for fault, (count, _) in faults.REPAIRABLE.items()}}
    print(f"{'fault':<28}{'hosts':>6}{'median s':>9}  cause")
    for fault, count in {**cases, faults.mtu_black_hole: 2}.items():
        runs = [check_hosts(directory, count, fault) for _ in range(rounds)]
        report = runs[-1][1]
        proven = any(remedy["verified"] for each in report["findings"] for remedy in each["remedies"])
        seconds = statistics.median(seconds for seconds, _ in runs)
        name = fault.__name__.replace("_", " ")
        print(
            f"{name:<28}{count:>6}{seconds:>9.1f}  {report['cause']}{', repair proven' * proven}", flush=True
        )


def scale(directory, rounds):
    print(f"{'one closed host among':<28}{'calls':>6}{'median s':>9}  blamed")
    for count in (4, 16, 64):
        flags = ("--no-torch", "--backend", "gloo")
        runs = [
            check_hosts(directory, count, lambda hosts: hosts[-1].allow_inbound_only(), *flags)
            for _ in range(rounds)
        ]
        report, seconds = runs[-1][1], statistics.median(seconds for seconds, _ in runs)
        blamed = ", ".join(report["findings"][0]["hosts"])
        print(f"{count:<28}{len(report['routes']):>6}{seconds:>9.1f}  {blamed}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (healthy, repairs, scale)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", type=parts.get, metavar="|".join(parts))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if None in args.parts:
        parser.error(f"the parts are {', '.join(parts)}")
    with tempfile.TemporaryDirectory() as scratch:
        for part in args.parts or parts.values():
            part(Path(scratch), args.rounds)
