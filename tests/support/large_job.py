"""`python -m tests.support.large_job scattered|stalled NODES RANKS_PER_NODE`: a job to ask for its status.

The nodes share one process. Their rendezvous, connections, state, diagnosis and status are real; only the
ranks are made up. The last node has the status socket, so a question takes the longest way.
"""

import asyncio
import os
import random
import sys
from dataclasses import replace

from rankup.agent.tree import allow_many_descriptors
from rankup.control.rendezvous import meet
from rankup.coordinator import diagnosis
from rankup.coordinator.coordinator import Coordinator
from rankup.job import events
from rankup.job.collectives import Collective
from rankup.job.settings import PolicySettings
from rankup.job.snapshots import RankSnapshot
from rankup.job.spec import JobSpec
from rankup.job.stacks import Frame
from rankup.job.state import JobState
from rankup.live import overview, server
from rankup.live.status import RunIdentity
from tests.coordinator.model import start_at_once
from tests.support.processes import free_port

LATE_RANK, NOW = 517, 40.0
IN_A_CALL = (
    Frame("/job/train.py", 41, "step"),
    Frame("/env/site-packages/torch/distributed/distributed_c10d.py", 1, "all_reduce"),
)


def snapshot(rank, node, size, stalled):
    known = RankSnapshot(rank, node.hostname, world_size=size)
    if not stalled:
        return replace(known, frames=(Frame("/job/model.py", random.randrange(200), "forward"),))
    if rank == LATE_RANK:
        done = Collective("0", 8, "all_reduce", "nccl", "completed")
        return replace(known, frames=(Frame("/job/data.py", 18, "next_batch"),), collectives=(done,))
    return replace(
        known, frames=IN_A_CALL, collectives=(Collective("0", 9, "all_reduce", "nccl"),), waited=NOW
    )


def state_of(nodes, snapshots, stalled):
    coordinator = Coordinator(JobState.after_rendezvous(nodes, 0, PolicySettings()), print)
    start_at_once(coordinator.state)
    for number, node in enumerate(nodes):
        beat = events.Heartbeat(True, completed=dict.fromkeys(node.ranks, 8))
        coordinator.record(0 if stalled else NOW, number, beat)
    for action in coordinator.decisions(NOW):
        for number, node in enumerate(nodes if isinstance(action, events.TakeSnapshots) else ()):
            coordinator.record(NOW, number, events.Snapshots(action.round, snapshots(node)))
        if task := diagnosis.task(action, coordinator.state, NOW):
            coordinator.record(NOW, 0, task.run())
    return coordinator.state


async def main(shape, count, per_node):
    allow_many_descriptors()
    spec = JobSpec(nnodes=count, nproc=per_node, master_port=free_port())
    planes = await asyncio.gather(*(meet(replace(spec, node_rank=at), len, True) for at in range(count)))
    nodes = [replace(node, hostname=f"gpu{at}") for at, node in enumerate(planes[0].nodes)]

    def snapshots(node):
        return tuple(snapshot(rank, node, count * per_node, shape == "stalled") for rank in node.ranks)

    state = state_of(nodes, snapshots, shape == "stalled")
    run = RunIdentity(planes[0].run_id, "train.py", nodes[-1].hostname, os.getpid())

    async def describe(located):
        return overview.overview(run, state, NOW, located)

    exchanges = [
        server.StatusExchange(
            plane,
            lambda node=node: tuple(map(overview.locate, snapshots(node))),
            describe,
        )
        for plane, node in zip(planes, nodes, strict=True)
    ]
    listener = await server.serve(lambda: run, exchanges[-1].status)
    print("ready", flush=True)
    await listener.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])))
