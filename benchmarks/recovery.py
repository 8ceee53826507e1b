"""Recovery on test hosts: seconds from a fault to the next training step, and a soak of random faults.

    python -m benchmarks.recovery speed [--runs 5] [--ft-launcher PROGRAM]
    python -m benchmarks.recovery soak [--faults 50] [--seed 1]

Run it as root from the repository's root.
"""

import argparse
import contextlib
import os
import re
import signal
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path
from random import Random

from tests.support.hosts import Network
from tests.support.processes import RANKUP, TORCHRUN, Process, eventually
from tests.support.runs import RESUMING_JOB
from tests.support.training import undisturbed

TRAINS = re.compile(r"trains from step (\d+) as process (\d+) at (\S+)\n")
# How long a launcher gets to train again before it counts as having failed to.
LIMIT = 60
C10D = ("--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=node0", "--max-restarts=3")
CUT = "table inet cut { chain in { type filter hook input priority 0; iif eth0 drop; }; }"


def seconds_to_train_again(command, fault, third=None, env=None):
    """Two nodes train, and `third` waits on another host. None if the job does not go on."""
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        directory = Path(name)
        hosts = stack.enter_context(contextlib.closing(Network(3, directory))).hosts

        def start(argv, host):
            node = Process([*argv, RESUMING_JOB, 10**6, 0.05], directory / host.name, host, env, directory)
            return stack.enter_context(contextlib.closing(node))

        nodes = [start(command, host) for host in hosts[:2]]
        pid = int(eventually(lambda: TRAINS.search(nodes[1].stdout))[2])
        if third:
            start(third, hosts[2])
        time.sleep(10)  # A fault comes long after the start, and after a spare's preflight.
        struck = time.time()
        if fault == "crash":
            os.kill(pid, signal.SIGSEGV)
        else:
            hosts[1].lose_power()
        eventually(lambda: len(TRAINS.findall(nodes[0].stdout)) > 1 or time.time() > struck + LIMIT)
        return next((float(at) - struck for _, _, at in TRAINS.findall(nodes[0].stdout)[1:]), None)


def speed(options):
    ours = (*RANKUP, "run", "--recover", *C10D)
    # Without it, restarted ranks can read their predecessors' addresses from the store.
    fresh_store = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    rows = {
        ("crash", "rankup"): (ours, None, None),
        ("crash", "torchrun"): ((*TORCHRUN, *C10D), None, fresh_store),
        ("power", "rankup"): (ours, (*ours, "--spare"), None),
        ("power", "torchrun"): ((*TORCHRUN, *C10D), (*TORCHRUN, *C10D), fresh_store),
    }
    if options.ft_launcher:
        theirs = (options.ft_launcher, "--ignore-missing-fault-tol-cfg", *C10D)
        rows["crash", "ft_launcher"] = (theirs, None, fresh_store)
        rows["power", "ft_launcher"] = (theirs, theirs, fresh_store)
    times = {row: [] for row in rows}
    for _ in range(options.runs):
        for (fault, name), (command, third, env) in rows.items():
            # A launcher that waits for the group's timeout would do so every time.
            if times[fault, name] != [None] or fault == "crash":
                times[fault, name].append(seconds_to_train_again(command, fault, third, env))
    for (fault, name), all_runs in sorted(times.items()):
        done = [each for each in all_runs if each]
        figure = f"{statistics.median(done):.1f} s ({min(done):.1f} to {max(done):.1f})" if done else "-"
        print(f"{fault:6} {name:12} {figure}; {len(done)} of {len(all_runs)} trained again within {LIMIT} s")


class Soak:
    """Four nodes, and a scheduler that starts a node again if it was killed or asks for that."""

    STEPS_APART = 10

    def __init__(self, directory, hosts, faults, seed):
        self.directory, self.hosts, self.faults, self.random = directory, hosts, faults, Random(seed)
        self.steps = self.STEPS_APART * (faults + 1)
        self.done, self.exits, self.back_at, self.started = Counter(), Counter(), {}, []
        for step in range(self.STEPS_APART + 2, self.steps, self.STEPS_APART):
            (directory / f"pause-{step}").touch()
        self.nodes = [self.start(index) for index in range(len(hosts))]

    def start(self, index):
        flags = ("--recover", "--max-restarts=200", "--stall-after=5", "--kill-after=15")
        place = (f"--nnodes={len(self.hosts)}", f"--node-rank={index}", "--master-addr=node0")
        argv = [*RANKUP, "run", *flags, *place, RESUMING_JOB, self.steps]
        output = self.directory / f"node{index}-{len(self.started)}"
        self.started.append(Process(argv, output, self.hosts[index], cwd=self.directory))
        return self.started[-1]

    def schedule(self):
        for index, (host, node) in enumerate(zip(self.hosts, self.nodes, strict=True)):
            if time.monotonic() < self.back_at.get(index, 0):
                continue
            if self.back_at.pop(index, None):
                host.sh("ip link set eth0 up; nft flush ruleset")
            if (status := node.popen.poll()) and not host.processes():
                assert status in (75, -signal.SIGKILL), node.output
                self.exits[status] += 1
                self.nodes[index] = self.start(index)

    def wait(self, condition):
        return eventually(lambda: self.schedule() or condition(), timeout=600)

    def strike(self):
        fault = self.random.choices(
            ["SIGSEGV", "SIGKILL", "SIGSTOP", "power", "link", "rankup killed"], [4, 3, 1, 1, 1, 1]
        )[0]
        index = self.random.randrange(0 if fault.startswith("SIG") else 1, len(self.hosts))
        host, node = self.hosts[index], self.nodes[index]
        if fault.startswith("SIG"):
            ranks = [int(pid) for _, pid, _ in TRAINS.findall(node.stdout) if int(pid) in host.processes()]
            if not ranks:
                return
            with contextlib.suppress(ProcessLookupError):
                os.kill(ranks[-1], signal.Signals[fault])
        elif fault == "rankup killed":
            node.popen.kill()
        else:
            host.lose_power() if fault == "power" else host.nft(CUT)
            self.back_at[index] = time.monotonic() + self.random.uniform(2, 20)
        self.done[fault] += 1
        print(f"{self.done.total():3} {fault} on node{index}", flush=True)

    def run(self):
        for step in range(self.STEPS_APART + 2, self.steps, self.STEPS_APART):
            self.wait(lambda step=step: all(f"before step {step} " in node.stdout for node in self.nodes))
            if self.done.total() < self.faults:
                self.strike()
            (self.directory / f"pause-{step}").unlink()
            if self.done.total() < self.faults and self.random.random() < 0.25:
                # Another, in the middle of the recovery.
                time.sleep(self.random.uniform(0, 4))
                self.strike()
        self.wait(lambda: all(node.popen.poll() == 0 for node in self.nodes))


def soak(options):
    directory, began = Path(tempfile.mkdtemp(prefix="rankup-soak-")), time.monotonic()
    print(f"the nodes' output is in {directory}", flush=True)
    with contextlib.closing(Network(4, directory)) as network:
        job = Soak(directory, network.hosts, options.faults, options.seed)
        job.run()
        left = sum(len(host.processes()) for host in network.hosts)
    right = all(undisturbed(job.steps, 4) in node.stdout for node in job.nodes)
    print(f"{job.done.total()} faults in {time.monotonic() - began:.0f} s: {dict(job.done)}")
    print(f"nodes started again, by their exit status: {dict(job.exits)}")
    print(f"the weights are {'right' if right else 'WRONG'}, and {left} processes are left")
    raise SystemExit(left > 0 or not right)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["speed", "soak"])
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--ft-launcher", help="NVRx's, under a Python that has the same torch")
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as state:
        os.environ.update(XDG_STATE_HOME=state, XDG_CACHE_HOME=state, OMP_NUM_THREADS="1")
        (speed if arguments.part == "speed" else soak)(arguments)
