"""A soak of healthy jobs on two test hosts, with random harmless disturbances. None may be harmed.

    python -m benchmarks.harmless [--jobs 200] [--first 0] [--at-once 6]

Run it as root from the repository's root. A job's number is its seed.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

from tests.support.hosts import Network
from tests.support.processes import RANKUP, Process, eventually

JOB = Path(__file__).parents[1] / "tests/support/odd_job.py"
GARBAGE = "import os, socket, sys; socket.create_connection(('127.0.0.1', sys.argv[1])).send(os.urandom(999))"


def stop_for(pid, seconds):
    os.kill(pid, signal.SIGSTOP)
    time.sleep(seconds)
    os.kill(pid, signal.SIGCONT)


def ports_of(host, node, state):
    rows = host.sh(f"ss --tcp --numeric --processes --no-header state {state}").splitlines()
    return [row.split()[2].rpartition(":")[2] for row in rows if f"pid={node.pid}," in row]


def filter_for(host, rule, seconds):
    host.nft(f"table inet soak {{ chain in {{ type filter hook input priority 0; iif eth0 {rule}; }}; }}")
    time.sleep(seconds)
    host.nft("delete table inet soak")


def stop_rankup(host, node, seconds):
    stop_for(node.pid, seconds)


def stop_the_rank(host, node, seconds):
    stop_for(int(re.search(r"training as process (\d+)", node.stdout)[1]), seconds)


def reset_the_control_connection(host, node, seconds):
    for port in ports_of(host, node, "established")[:1]:
        filter_for(host, f"tcp dport {port} reject with tcp reset", seconds)


def cut_the_link(host, node, seconds):
    filter_for(host, "drop", seconds)


def warn_every_process(host, node, seconds):
    for pid in host.processes():
        # As a scheduler does. A helper of the script's would die of it, with or without rankup.
        with contextlib.suppress(OSError):
            if b"MemoryError" not in Path(f"/proc/{pid}/cmdline").read_bytes():
                os.kill(pid, signal.SIGUSR1)


def send_garbage(host, node, seconds):
    for port in ports_of(host, node, "listening"):
        host.sh(f'{sys.executable} -S -c "{GARBAGE}" {port}')


def remove_the_run_directory(host, node, seconds):
    shutil.rmtree(Path(f"/proc/{node.pid}/cwd/runs").resolve(), ignore_errors=True)


DISTURBANCES = [
    stop_rankup,
    stop_the_rank,
    reset_the_control_connection,
    cut_the_link,
    warn_every_process,
    send_garbage,
    remove_the_run_directory,
]


def run_job(seed):
    random, directory = Random(seed), Path(tempfile.mkdtemp(prefix=f"rankup-harmless-{seed}-"))
    flags = ["--no-check", "--stall-after=1", "--run-dir=runs", "--nnodes=2", "--master-addr=node0"]
    flags += random.choice([[], ["--recover"], ["--max-restarts=1"]])
    launcher = [] if random.random() < 0.2 else ["--", sys.executable]
    with contextlib.ExitStack() as stack:
        hosts, nodes = stack.enter_context(contextlib.closing(Network(2, directory))).hosts, []
        for index, host in enumerate(hosts):
            own = [f"--node-rank={index}", f"--report={index}.json"]
            argv = [*RANKUP, "run", *flags, *own, *launcher, JOB, seed]
            nodes.append(Process(argv, directory / host.name, host, cwd=directory))
            stack.callback(nodes[-1].close)
        try:
            eventually(lambda: all("training as" in node.stdout for node in nodes), "the start")
            for disturb in random.sample(DISTURBANCES, 2):
                index = random.randrange(2)
                disturb(hosts[index], nodes[index], random.uniform(0.5, 4))
            (directory / "enough").touch()
            for index, node in enumerate(nodes):
                assert node.wait() == 0
                report = json.loads((directory / f"{index}.json").read_text())
                assert (report["status"], len(report["attempts"])) == ("ok", 1)
                assert node.stdout.count("finished") == 1
        except (AssertionError, OSError) as error:
            print(f"job {seed} was harmed: see {directory}. {str(error)[:200]}", flush=True)
            return "harmed"
        if any(host.processes() for host in hosts):
            print(f"job {seed} has left a process", flush=True)
            return "left a process"
    shutil.rmtree(directory)
    return "untouched"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--at-once", type=int, default=6)
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    with ThreadPoolExecutor(options.at_once) as pool:
        outcomes = Counter(pool.map(run_job, range(options.first, options.first + options.jobs)))
    print(dict(outcomes))
    raise SystemExit(outcomes["untouched"] < options.jobs)
