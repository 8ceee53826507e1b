"""A data-parallel job in simulated time: raw samples, through the real summary, fold and policy."""

import bisect
import random
from collections import Counter

from rankup.coordinator import diagnosis, slow_ranks
from rankup.diagnose.slow_samples import GroupSamples, Samples, StackSamples, summarize
from rankup.job import events, fold
from rankup.job.settings import PolicySettings
from rankup.job.spec import Node
from rankup.job.state import JobState
from tests.coordinator.model import start_at_once

WORKING = (("/job/train.py", 20, "forward", "y = layer(x)"),)
EXTRA_WORK = (("/job/train.py", 50, "main", "score(model)"),)
WAITING = (
    ("/job/train.py", 30, "step", ""),
    ("/env/site-packages/torch/distributed/distributed_c10d.py", 1, "all_reduce", "work.wait()"),
)
EXCHANGE = 0.005


class SampledJob:
    """`work(rank, now)` is how long a step's work takes, and `extra_work(now)` what rank 0 does after it.

    Each node has a clock of its own.
    """

    def __init__(self, work, nodes=3, per_node=1, gpu=lambda rank, now: None, extra_work=lambda now: 0):
        self.extra_work, self._extra_from = extra_work, []
        self.work, self.gpu, self.nodes, self.per_node = work, gpu, nodes, per_node
        self.random, self.ranks = random.Random(0), range(nodes * per_node)
        self.clocks = [self.random.uniform(0, 1e6) for _ in range(nodes)]
        members = [Node(f"node{node}", nproc=per_node, first_rank=node * per_node) for node in range(nodes)]
        self.state = JobState.after_rendezvous(members, 0, PolicySettings())
        self.now, self.observers, self.said, self.fast_rounds = 0, [], [], 0
        # When each step starts, and when each rank arrives at its end.
        self._starts, self._arrivals, self._dropped = [0.0], [], 0
        self._collected_at, self._fast, self._informed, self._begun = 0, False, False, 0
        start_at_once(self.state)

    def record(self, node, what, delay=0.0):
        entry = events.Entry(self.now + delay, node, what)
        fold.apply(self.state, entry)
        for observer in self.observers:
            observer(entry, self.state)

    def run(self, seconds):
        for self.now in range(self.now + 1, self.now + seconds + 1):  # noqa: B020
            self._beat()
            while action := slow_ranks.decide(self.state, self.now):
                self.record(0, action)
                if task := diagnosis.task(action, self.state, self.now):
                    self.record(0, self.diagnose(task))
                elif isinstance(action, events.CollectProfiles):
                    self._answer(action)
                elif isinstance(action, events.WarnSlow | events.ClearSlow):
                    self.said.append((self.now, action.note))
        return self

    def diagnose(self, task):
        return task.run()

    def _beat(self):
        while self._starts[-1] <= self.now:
            start = self._starts[-1]
            self._arrivals.append([start + self.work(rank, start) for rank in self.ranks])
            self._extra_from.append(self._arrivals[-1][0])
            self._arrivals[-1][0] += self.extra_work(start)
            self._starts.append(max(self._arrivals[-1]) + EXCHANGE)
        begun = self._sample(0, self.now)[0]
        if begun != self._begun:
            for node, clock in enumerate(self.clocks):
                completed = dict.fromkeys(self._ranks_of(node), begun)
                heartbeat = events.Heartbeat(True, completed=completed, clock=clock + self.now, begun=begun)
                self.record(node, heartbeat, delay=self.random.expovariate(500))
        self._begun = begun

    def _ranks_of(self, node):
        return range(node * self.per_node, (node + 1) * self.per_node)

    def _sample(self, rank, at):
        """How many collectives it has begun, and its stack."""
        step = bisect.bisect(self._starts, at) - 1
        waits = self._arrivals[step][rank] <= at
        stack = WAITING if waits else EXTRA_WORK if rank == 0 and self._extra_from[step] <= at else WORKING
        return self._dropped + step + waits, stack

    def _answer(self, order):
        rate = 30 if self._fast else 1
        self._informed |= order.read_recorders
        for node in range(self.nodes):
            ticks = range(self._collected_at * rate, self.now * rate)
            times = [(tick + self.random.random()) / rate for tick in ticks]
            profiles = [self._profile(node, rank, times) for rank in self._ranks_of(node)]
            self.record(node, events.Profiles(order.round, tuple(filter(None, profiles))))
        self._collected_at, self._fast = self.now, order.then_fast
        self.fast_rounds += order.then_fast
        over = bisect.bisect(self._starts, self.now) - 1
        del self._starts[:over], self._arrivals[:over], self._extra_from[:over]
        self._dropped += over

    def _profile(self, node, rank, times):
        seen = [self._sample(rank, at) for at in times]
        stacks = Counter(stack for _, stack in seen)
        samples = Samples(
            times=[self.clocks[node] + at for at in times],
            groups=[GroupSamples("gloo/0/0", len(self.ranks), [begun for begun, _ in seen])],
            stacks=[StackSamples("", False, list(stack), n) for stack, n in stacks.items()],
            partners=() if self._informed else None,
        )
        return summarize(rank, samples, self.gpu(rank, self.now) if self._fast else None)
