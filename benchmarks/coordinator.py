"""What node 0's rankup costs in a large healthy job, and how long it takes to name a late rank there.

    python -m benchmarks.coordinator [--ranks 10000] [--seconds 60]
    python -m benchmarks.coordinator --echoes [--ranks 1000]

With --echoes all ranks but the last report a closed connection, and then the last its own exception. It
prints whether that was found, and the longest pause of node 0's event loop until the job had been ended.

Node 0 is a real `rankup run`. The other nodes, of 8 ranks each, share this process: each has a real
connection and sends what an agent would, but runs no ranks.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import gc
import json
import random
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.hangs import snapshot
from rankup.agent.agent import ACTIONS, EVENTS, heartbeat_interval
from rankup.agent.tree import allow_many_descriptors
from rankup.control.rendezvous import meet
from rankup.job import events
from rankup.job.attempts import Waits
from rankup.job.failures import Excerpt, ProcessFailure
from rankup.job.nodes import NODE_0
from rankup.job.profiles import Activity, Arrivals, RankProfile, Spent
from rankup.job.spec import JobSpec
from rankup.job.state import Preparation
from tests.support.processes import RANKUP, Process, free_port

PER_NODE, STALL_AFTER = 8, 30
SPENT = (Spent(Activity.CODE, "train.py:40", 40.0), Spent(Activity.WAITING, "train.py:41", 20.0))
ECHO = "RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer [198.18.{}.{}]:{}"
REAL = "KeyError: 'the real bug'"
# rankup, with a timer on its loop. At the first failure it forgets the pauses so far.
WITH_A_TIMER = """
import asyncio, sys, time
from rankup.agent.agent import Agent
from rankup.cli.main import main

async def run(agent, run=Agent.run):
    job, longest = asyncio.create_task(run(agent)), 0.0
    while not job.done():
        before = time.monotonic()
        await asyncio.sleep(0.001)
        longest = max(longest, time.monotonic() - before) if agent.state.attempt.failures else 0.0
    print(longest, flush=True)
    return job.result()

Agent.run = run
sys.exit(main())
"""


class SimulatedNode:
    def __init__(self, plane, size):
        ranks = plane.nodes[plane.here].ranks
        # Node 0 runs no ranks either, so node 1 answers for them.
        self.plane, self.ranks = plane, range(0 if plane.here == 1 else ranks.start, ranks.stop)
        self.snapshots = tuple(snapshot(rank, size, "late rank") for rank in self.ranks)
        self.started, self.stalled_at, self.asked = asyncio.Event(), None, 0
        plane.listen(ACTIONS, self.obey)
        self.send(events.Ready())

    def send(self, event):
        self.plane.send(EVENTS, event, [NODE_0])

    def obey(self, _, action):
        if isinstance(action, events.Prepare):
            self.send(events.Prepared(action.number, Preparation()))
        elif isinstance(action, events.Start):
            self.started.set()
        elif isinstance(action, events.TakeSnapshots):
            self.asked += 1
            self.send(events.Snapshots(action.round, self.snapshots))
        elif isinstance(action, events.CollectProfiles):
            arrivals = (Arrivals("0", len(self.plane.nodes) * PER_NODE, 4.0, 2, 0, tuple(range(8))),)
            profiles = (RankProfile(rank, time.monotonic(), 60, SPENT, arrivals) for rank in self.ranks)
            self.send(events.Profiles(action.round, tuple(profiles)))

    def fail(self, rank, error):
        frames = (
            f'  File "/job/model{at}.py", line {at + rank % 7}, in forward\n    x = f(x)\n'
            for at in range(25)
        )
        text = f"Traceback (most recent call last):\n{''.join(frames)}{error}\n"
        logs = (Excerpt(f"rank-{rank}.log", 100 + rank, text),)
        self.send(events.Failed(ProcessFailure("raised", f"gpu{self.plane.here}", rank, 1, text, logs, True)))

    async def beat(self):
        interval = heartbeat_interval(len(self.plane.nodes), STALL_AFTER)
        await asyncio.sleep(random.uniform(0, interval))
        while True:
            now = time.monotonic()
            if self.stalled_at:
                self.send(events.Heartbeat(waits=(Waits(now - self.stalled_at),), clock=now))
            else:
                completed = dict.fromkeys(self.ranks, count := int(4 * now))
                self.send(events.Heartbeat(True, True, completed=completed, clock=now, begun=count))
            await asyncio.sleep(interval)


async def start_nodes(spec):
    async def join(node_rank):
        async with at_once:
            meeting = asyncio.create_task(meet(dataclasses.replace(spec, node_rank=node_rank), str, True))
            await asyncio.sleep(0.2)
        return SimulatedNode(await meeting, spec.nnodes * PER_NODE)

    at_once = asyncio.Semaphore(100)
    nodes = await asyncio.gather(*map(join, range(1, spec.nnodes)))
    await asyncio.gather(*(node.started.wait() for node in nodes))
    return nodes


async def measure_echoes(node_0, spec, report):
    nodes = await start_nodes(spec)
    await asyncio.sleep(1)
    *echoes, (last_node, last_rank) = ((node, rank) for node in nodes for rank in node.ranks)
    began = time.monotonic()
    for node, rank in echoes:
        node.fail(rank, ECHO.format(*divmod(rank // PER_NODE, 250), random.randrange(32768, 61000)))
    await asyncio.sleep(0.5)
    last_node.fail(last_rank, REAL)
    while not node_0.stdout:
        await asyncio.sleep(0.02)
    seconds = time.monotonic() - began
    await asyncio.to_thread(node_0.wait)
    finding = json.loads(report.read_text())["findings"][0]
    found = REAL in finding["summary"] and finding["ranks"] == [last_rank]
    print(
        f"{len(echoes)} echoes: the real exception is {'found' if found else 'MISSED'} after {seconds:.1f} s"
    )
    print(f"the longest pause of node 0's loop: {1000 * float(node_0.stdout):.0f} ms")


async def measure(node_0, spec, seconds):
    def processor_time():
        return sum(process.cpu_times()[:2])

    process, nodes = psutil.Process(node_0.pid), await start_nodes(spec)
    beats = [asyncio.create_task(node.beat()) for node in nodes]
    before = processor_time()
    await asyncio.sleep(seconds)
    share, memory = (processor_time() - before) / seconds, process.memory_info().rss
    print(f"healthy, {len(beats) + 1} nodes: {share:.1%} of a core, {memory / 1e6:.0f} MB", flush=True)

    before = processor_time()
    for node in nodes:
        node.stalled_at, node.asked = time.monotonic(), 0
    while "no progress" not in node_0.stderr:
        await asyncio.sleep(0.1)
    waited, rounds = time.monotonic() - nodes[0].stalled_at, nodes[0].asked
    spent = (processor_time() - before - share * waited) / rounds
    print(f"a stall is told after {waited:.1f} s; a round of snapshots takes {spent:.1f} s of a core")
    print(node_0.stderr[node_0.stderr.index("no progress") :][:200])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, help="a multiple of 8")
    parser.add_argument("--echoes", action="store_true")
    parser.add_argument("--seconds", type=float, default=60)
    options = parser.parse_args()
    ranks = options.ranks or (1000 if options.echoes else 10_000)
    allow_many_descriptors()
    # The simulated nodes share one heap, whose collection would stop them all at once.
    gc.disable()
    spec = JobSpec(ranks // PER_NODE, nproc=PER_NODE, master_port=free_port())
    place = (f"--nnodes={spec.nnodes}", f"--nproc-per-node={PER_NODE}", f"--master-port={spec.master_port}")
    with tempfile.TemporaryDirectory() as directory:
        report = Path(directory, "report.json")
        rankup = (sys.executable, "-c", WITH_A_TIMER) if options.echoes else RANKUP
        flags = ("--no-check", f"--run-dir={directory}", f"--report={report}", *place)
        argv = [*rankup, "run", *flags, "--", "sleep", "infinity"]
        with contextlib.closing(Process(argv, Path(directory, "node0"))) as node_0:
            if options.echoes:
                asyncio.run(measure_echoes(node_0, spec, report))
            else:
                asyncio.run(measure(node_0, spec, options.seconds))


if __name__ == "__main__":
    main()
