"""What node 0's rankup costs in a large healthy job, and how long it takes to name a late rank there.

    python -m benchmarks.coordinator [--ranks 10000] [--seconds 60]

Node 0 is a real `rankup run`. The other nodes, of 8 ranks each, share this process: each has a real
connection and sends what an agent would, but runs no ranks.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import gc
import random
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
from rankup.job.nodes import NODE_0
from rankup.job.profiles import Activity, Arrivals, RankProfile, Spent
from rankup.job.spec import JobSpec
from rankup.job.state import Preparation
from tests.support.processes import RANKUP, Process, free_port

PER_NODE, STALL_AFTER = 8, 30
SPENT = (Spent(Activity.CODE, "train.py:40", 40.0), Spent(Activity.WAITING, "train.py:41", 20.0))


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

    async def beat(self):
        interval = heartbeat_interval(len(self.plane.nodes), STALL_AFTER)
        await asyncio.sleep(random.uniform(0, interval))
        while True:
            now = time.monotonic()
            if self.stalled_at:
                self.send(events.Heartbeat(waits=Waits(now - self.stalled_at), clock=now))
            else:
                completed = dict.fromkeys(self.ranks, count := int(4 * now))
                self.send(events.Heartbeat(True, True, completed=completed, clock=now, begun=count))
            await asyncio.sleep(interval)


async def measure(master, spec, seconds):
    async def join(node_rank):
        async with at_once:
            meeting = asyncio.create_task(meet(dataclasses.replace(spec, node_rank=node_rank), str, True))
            await asyncio.sleep(0.2)
        return SimulatedNode(await meeting, spec.nnodes * PER_NODE)

    def processor_time():
        return sum(process.cpu_times()[:2])

    process, at_once = psutil.Process(master.pid), asyncio.Semaphore(100)
    nodes = await asyncio.gather(*map(join, range(1, spec.nnodes)))
    await asyncio.gather(*(node.started.wait() for node in nodes))
    beats = [asyncio.create_task(node.beat()) for node in nodes]
    before = processor_time()
    await asyncio.sleep(seconds)
    share, memory = (processor_time() - before) / seconds, process.memory_info().rss
    print(f"healthy, {len(beats) + 1} nodes: {share:.1%} of a core, {memory / 1e6:.0f} MB", flush=True)

    before = processor_time()
    for node in nodes:
        node.stalled_at, node.asked = time.monotonic(), 0
    while "no progress" not in master.stderr:
        await asyncio.sleep(0.1)
    waited, rounds = time.monotonic() - nodes[0].stalled_at, nodes[0].asked
    spent = (processor_time() - before - share * waited) / rounds
    print(f"a stall is told after {waited:.1f} s; a round of snapshots takes {spent:.1f} s of a core")
    print(master.stderr[master.stderr.index("no progress") :][:200])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=10_000, help="a multiple of 8")
    parser.add_argument("--seconds", type=float, default=60)
    options = parser.parse_args()
    allow_many_descriptors()
    # The simulated nodes share one heap, whose collection would stop them all at once.
    gc.disable()
    spec = JobSpec(options.ranks // PER_NODE, nproc=PER_NODE, master_port=free_port())
    place = (f"--nnodes={spec.nnodes}", f"--nproc-per-node={PER_NODE}", f"--master-port={spec.master_port}")
    with tempfile.TemporaryDirectory() as directory:
        argv = [*RANKUP, "run", "--no-check", f"--run-dir={directory}", *place, "--", "sleep", "infinity"]
        with contextlib.closing(Process(argv, Path(directory, "node0"))) as master:
            asyncio.run(measure(master, spec, options.seconds))


if __name__ == "__main__":
    main()
