"""What node 0's rankup costs in a large healthy job, and how long it takes to name a late rank there.

    python -m benchmarks.coordinator [--ranks 10000] [--seconds 60]

Node 0 is a real `rankup run`. The other nodes, of 8 ranks each, share this process: each has a real
connection and sends what an agent would, but runs no ranks.
"""

import argparse
import asyncio
import dataclasses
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
from rankup.job.nodes import MASTER
from rankup.job.spec import JobSpec
from rankup.job.state import Preparation
from tests.support.processes import RANKUP, Process, free_port

PER_NODE, STALL_AFTER = 8, 30


class SimulatedNode:
    def __init__(self, plane, size):
        self.plane, self.size, self.ranks = plane, size, plane.nodes[plane.here].ranks
        self.started, self.stalled_at, self.answer = asyncio.Event(), None, b""
        plane.listen(ACTIONS, self.obey)
        self.send(events.Ready())

    def send(self, event):
        self.plane.send(EVENTS, event, [MASTER])

    def obey(self, _, action):
        if isinstance(action, events.Prepare):
            self.send(events.Prepared(action.number, Preparation()))
        elif isinstance(action, events.Start):
            self.started.set()
        elif isinstance(action, events.TakeSnapshots):
            self.send(events.Snapshots(action.round, self.snapshots))
        elif isinstance(action, events.CollectProfiles):
            self.send(profiles(action, self.ranks))

    async def beat(self):
        interval = heartbeat_interval(len(self.plane.nodes), STALL_AFTER)
        await self.started.wait()
        await asyncio.sleep(random.uniform(0, interval))
        while True:
            if self.stalled_at:
                self.send(events.Heartbeat(waits=Waits(time.monotonic() - self.stalled_at)))
            else:
                self.send(events.Heartbeat(True, True, completed=dict.fromkeys(self.ranks, int(time.time()))))
            await asyncio.sleep(interval)
