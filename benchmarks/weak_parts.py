"""Whether `check` names a weak part alone, and a healthy cluster not at all. It needs root.

    python -m benchmarks.weak_parts weak FIRST LAST      # one weak part for each seed
    python -m benchmarks.weak_parts healthy FIRST LAST
    python -m benchmarks.weak_parts time                 # the whole command on 8 hosts

A run is one whole `check` on 4 to 8 test hosts, beside neighbours that use the CPUs and the network in
bursts. With --gpus, the hosts are 4 simulated machines. To save time, each host's process and its import of
torch are kept from one run to the next. The ranks, the process groups and all readings are new each time.
"""

import argparse
import contextlib
import functools
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.gpu.simulator import Card, Machine, SimulatedNode, torch_releases
from tests.support.hosts import Network
from tests.support.weaknesses import crowded_out, full_disk, hung_mount, shape, starved

MEGABITS, CARD_MEGABYTES, GIGAFLOPS = 1000, 50, 4.0
NEIGHBOUR_PORT = 29400
# In turn, by seed.
ON_CPUS = ("link", "node", "stolen", "link", "node", "crowded", "link", "node", "stolen", "storage")
ON_GPUS = ("gpu", "card")


def serve():
    """On a host: a check for each line of standard input."""
    from rankup.job.spec import JobSpec
    from rankup.preflight import handler, session

    probe = handler.WarmProbe(sys.executable)
    probe.runner.runtime(240)
    probe.runner.close, probe.store = probe.runner.stop, _Kept(probe.store)
    session.PreflightOptions = functools.partial(handler.PreflightOptions, warm_probe=probe)
    print(probe.runner._process.pid, flush=True)
    for run in map(json.loads, sys.stdin):
        spec = JobSpec(run["hosts"], node_rank=run["rank"], master_addr="node0", master_port=29500)
        options = {"backend": run["backend"], "min_busbw": None, "probe_torch": True, "paths": [run["path"]]}
        print(json.dumps(session.check_spec(spec, say=lambda _: None, **options).to_dict()), flush=True)


class _Kept:
    def __init__(self, store):
        self.dup, self.getsockname = store.dup, store.getsockname

    def close(self):
        pass


def neighbour(seed, role, peer=""):
    """Bursts of 10 to 500 ms: of arithmetic half of the time, or of traffic a fifth of it."""
    chance, data = random.Random(seed), bytes(1 << 16)
    if role == "sink":
        with socket.create_server(("", NEIGHBOUR_PORT)) as server:
            print(flush=True)
            while True:
                with server.accept()[0] as caller, contextlib.suppress(OSError):
                    while caller.recv(1 << 20):
                        pass
    link = socket.create_connection((peer, NEIGHBOUR_PORT)) if peer else None
    while True:
        until = time.monotonic() + chance.uniform(0.01, 0.5)
        while time.monotonic() < until:
            link.sendall(data) if link else None
        time.sleep(chance.uniform(0.01, 0.5) * (4 if link else 1))


class Testbed:
    def __init__(self, stack, on_gpus):
        self.on_gpus = on_gpus
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (path := directory / "checkpoints").mkdir()
        self.path, self.network = path, Network(4 if on_gpus else 8, directory)
        stack.callback(self.network.close)
        self.hosts = self.network.hosts
        if on_gpus:
            machine, release = Machine(1, cards=[Card()]), torch_releases()[-1]
            self.hosts = [SimulatedNode(each, machine, directory / each.name, release) for each in self.hosts]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.servers = [subprocess.Popen(self.own(each, "serve"), **pipes) for each in self.hosts]
        self.probes = [int(each.stdout.readline()) for each in self.servers]
        self.sink = subprocess.Popen(self.own(self.network.hosts[0], "neighbour", 0, "sink"), **pipes)
        self.sink.stdout.readline()

    @staticmethod
    def own(host, *arguments):
        return host.command(host.python, "-m", "benchmarks.weak_parts", *arguments)

    def run(self, seed, is_weak):
        """Returns what was wrong, what should be named, what was, and the report."""
        chance = random.Random(f"{seed} {is_weak}")
        count = 4 if self.on_gpus else chance.randint(4, 8)
        kinds = ON_GPUS if self.on_gpus else ON_CPUS
        kind = kinds[seed % len(kinds)] if is_weak else "healthy"
        # Half of the weak parts are at exactly half speed.
        share = chance.choice([0.5, round(chance.uniform(0.1, 0.5), 2)])
        self.reset(chance, count, is_limited=kind in ("link", "node") or chance.random() < 0.6)
        with contextlib.ExitStack() as stack:
            expected = self.weaken(stack, chance, kind, count, share) if is_weak else []
            noise = [("cpu",)] * chance.randint(1, 2) + [("traffic", "node0")] * (not self.on_gpus)
            for number, role in enumerate(noise):
                host = self.network.hosts[chance.randrange(1, count)]
                process = subprocess.Popen(self.own(host, "neighbour", f"{seed}.{number}", *role))
                stack.callback(process.wait)
                stack.callback(process.kill)
            report = self.check(count)
        named = [(each["cause"], sorted(each["hosts"])) for each in report["findings"] + report["warnings"]]
        what = f"{kind} at {share}" if kind not in ("healthy", "storage") else kind
        return f"{count} hosts, {what}", expected, named, report

    def reset(self, chance, count, is_limited):
        """Sound parts differ by up to a tenth. A link with no limit is as fast as the CPUs let it be."""
        for index, host in enumerate(self.hosts[:count]):
            own = chance.uniform(1, 1.1)
            if self.on_gpus:
                host.set_gpu(0, gigaflops=GIGAFLOPS * own)
                host.set_card_speed(0, round(CARD_MEGABYTES * own))
            else:
                shape(host, "eth0", MEGABITS * own if is_limited else None)
                shape(self.network.switch, f"port{index}", None)

    def weaken(self, stack, chance, kind, count, share):
        index, other = chance.sample(range(count), 2)
        host, partner = self.hosts[index], self.hosts[other]
        cause = "slow-node"
        if kind == "link":
            for one, far in [(host, partner), (partner, host)][: chance.randint(1, 2)]:
                shape(one, "eth0", MEGABITS, {far.address: MEGABITS * share})
            return [("slow-link", sorted([host.name, partner.name]))]
        if kind == "node":
            place = chance.choice([(host, "eth0"), (self.network.switch, f"port{index}")])
            shape(*place, MEGABITS * share)
        elif kind == "crowded":
            stack.enter_context(crowded_out(self.probes[index], share))
        elif kind == "stolen":
            stack.enter_context(starved(functools.partial(os.killpg, self.probes[index]), share))
        elif kind == "card":
            host.set_card_speed(0, round(CARD_MEGABYTES * share))
        elif kind == "gpu":
            host.set_gpu(0, gigaflops=GIGAFLOPS * share)
            cause = "gpu-degraded"
        elif chance.random() < 0.4:
            stack.enter_context(hung_mount(host, self.path))
            cause = "storage-stalled"
        else:
            stack.enter_context(full_disk(host, self.path, of_inodes=chance.random() < 0.5))
            cause = "disk-full"
        return [(cause, [host.name])]

    def check(self, count):
        run = {"hosts": count, "path": str(self.path), "backend": "nccl" if self.on_gpus else None}
        for rank, server in enumerate(self.servers[:count]):
            print(json.dumps({**run, "rank": rank}), file=server.stdin, flush=True)
        return [json.loads(server.stdout.readline()) for server in self.servers[:count]][0]  # noqa: RUF015


def seeded(seeds, is_weak, on_gpus):
    right = 0
    with contextlib.ExitStack() as stack:
        testbed = Testbed(stack, on_gpus)
        for seed in seeds:
            began = time.monotonic()
            what, expected, named, report = testbed.run(seed, is_weak)
            # A check that measured nothing has not shown a cluster to be healthy.
            is_right = named == expected and bool(report["speeds"])
            right += is_right
            verdict = "right" if is_right else f"WRONG: {named}, not {expected}"
            took = f"{time.monotonic() - began:4.1f} s, load {os.getloadavg()[0]:.1f}"
            print(f"seed {seed:<6}{what:<26}{took}  {verdict}", flush=True)
    print(f"{right} of {len(seeds)} are right")


def whole_command(rounds):
    from benchmarks.preflight import check_hosts

    def slow_node(hosts):
        for host in hosts:
            shape(host, "eth0", MEGABITS / 2 if host is hosts[3] else MEGABITS)

    with tempfile.TemporaryDirectory() as directory:
        for name, fault in (("healthy", lambda hosts: None), ("a node at half speed", slow_node)):
            runs = [check_hosts(directory, 8, fault) for _ in range(rounds)]
            times, named = [each for each, _ in runs], [each["hosts"] for each in runs[-1][1]["warnings"]]
            print(
                f"{name:<22}{statistics.median(times):5.1f} s ({min(times):.1f} to {max(times):.1f})  {named}"
            )


if __name__ == "__main__":
    if sys.argv[1:2] in (["serve"], ["neighbour"]):
        sys.exit(globals()[sys.argv[1]](*sys.argv[2:]))
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=("weak", "healthy", "time"))
    parser.add_argument("first", type=int, nargs="?", default=0)
    parser.add_argument("last", type=int, nargs="?", default=9)
    parser.add_argument("--gpus", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.part == "time":
        whole_command(args.rounds)
    else:
        seeded(range(args.first, args.last + 1), args.part == "weak", args.gpus)
