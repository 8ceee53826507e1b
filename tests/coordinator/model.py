"""A job of one rank on each machine, in made-up time. The coordinators are real; all else is modelled.

A machine does what an agent would: it reports what it sees, and obeys. It knows nothing of the policy.
"""

import copy
import heapq
import itertools
import signal
from collections import deque
from dataclasses import replace

from rankup.coordinator import diagnosis
from rankup.coordinator.coordinator import Coordinator, audience
from rankup.job import events, fold
from rankup.job.attempts import Phase, Waits
from rankup.job.collectives import Collective, Group
from rankup.job.failures import Excerpt, ProcessFailure
from rankup.job.nodes import NODE_0, Contact, NodeState, Role
from rankup.job.settings import PolicySettings
from rankup.job.spec import Node
from rankup.job.stacks import Frame
from rankup.job.state import JobState, Preparation, RankSnapshot
from rankup.report import Finding

TICK, SILENT_AFTER, CHECKPOINT_EVERY = 0.5, 2.0, 10
RECOVER = {"recover": True, "max_restarts": 10, "kill_after": 20.0}
WAITS = {"replace_within": 60.0, "outage_limit": 90.0}
OWN_CODE = (Frame("/job/train.py", 7, "load_batch", "rows = read(shard)"),)
IN_A_CALL = (*OWN_CODE, Frame("/env/site-packages/torch/distributed/distributed_c10d.py", 1, "all_reduce"))
ECHO = "RuntimeError: [../gloo/transport/tcp/pair.cc:534] Connection closed by peer [198.18.0.2]:4242"


def address(number):
    return f"198.18.0.{number + 1}"


def raise_again(error):
    raise error


def start_at_once(state):
    """Take node 0's `state` from the rendezvous into the first attempt, at time 0."""
    entries = [(node, events.Ready()) for node in state.members]
    entries.append((NODE_0, events.Prepare(1, state.members, check=False)))
    entries.append((NODE_0, events.Start(1, 0, 0, False, False, Preparation())))
    entries += [(node, events.RanksChanged("running")) for node in state.members]
    for node, what in entries:
        fold.apply(state, events.Entry(0.0, node, what))


class Rank:
    def __init__(self, attempt, members, node, step, now):
        self.attempt, self.members, self.number = attempt, members, members.index(node)
        self.step, self.first_step, self.moved_at = step, step, now
        self.state, self.stuck, self.held = "running", False, False


class Machine:
    def __init__(self, job, number, state):
        self.job, self.number, self.name = job, number, f"node{number}"
        self.opening, self.entries = copy.deepcopy(state), []
        self.coordinator, self.state = Coordinator(state, raise_again), state
        self.coordinator.observers.append(lambda entry, _: self.entries.append(entry))
        self.rank = self.finish = None
        # Without power it is silent. Where only rankup is killed, its connections are closed.
        self.powered, self.killed, self.sound = True, False, True
        # Whether the control connection is cut, and whether the ranks' connections are too.
        self.cut = self.cut_off = False
        # What its snapshots show of the timeout of the group that its rank waits in.
        self.timeout = None
        # Whether the job could run here only with a repair that slows all nodes down.
        self.needs_repair = False
        # The longest that a snapshot and a diagnosis take. With None the diagnosis raises.
        self.snapshot_time, self.diagnosis_time = TICK, 0.0
        # For how long its rank works on after the last collective, and its launcher waits after that.
        self.last_save = self.exit_barrier = 0.0
        self.to_node_0, self.from_node_0 = deque(), deque()
        self.link, self.heard_at = Contact.CONNECTED, job.now
        # How long its preflight takes, if it comes as a spare.
        self.check_time = 0.0
        job.later(lambda: job.at(job.now + self.check_time, self._join))

    @property
    def alive(self):
        return self.powered and not self.killed and not self.finish

    @property
    def actions(self):
        return [each.what for each in self.entries if isinstance(each.what, events.Action)]

    def record(self, node, what):
        if self.alive:
            self.coordinator.record(self.job.now, node, what)

    def emit(self, event):
        if self.alive and self.number != NODE_0:
            self.to_node_0.append(event)
        elif self.alive and isinstance(event, events.SharedEvent):
            for node in self.state.members[1:]:
                self.job.machines[node].from_node_0.append(event)
        self.record(self.number, event)

    def fail(self, error="ValueError: bad sample", status=1):
        """Its rank raises `error`, or with none dies of the signal in `status`."""
        if (rank := self.rank) and rank.state == "running" and not rank.held:
            rank.state = "dead"
            text = (
                f'Traceback (most recent call last):\n  File "train.py", line 9, in step\n    f()\n{error}\n'
            )
            failure = ProcessFailure("exited", self.name, rank.number, status, text, fatal=True)
            if error:
                logs, counters = (Excerpt("rank.log", 1, text),), (("step", rank.step),)
                failure = replace(failure, how="raised", traceback=text, logs=logs, counters=counters)
            self.emit(events.Failed(failure))

    def stick(self, stuck=True):
        if self.rank:
            self.rank.stuck = stuck

    def carry_out(self, action, decider):
        job, is_member = self.job, self.state.nodes[self.number].role is Role.ACTIVE
        if task := diagnosis.task(action, self.state, job.now):
            self.diagnose(task)
        elif isinstance(action, events.Prepare) and is_member:
            outcome = Preparation(self._check(action.members, action.replaceable) if action.check else None)
            job.later(lambda: self.emit(events.Prepared(action.number, outcome)))
        elif isinstance(action, events.Start) and is_member:
            assert not self.rank, "a rank of the last attempt is still there"
            self.rank = Rank(action.attempt, self.state.members, self.number, job.checkpoint, job.now)
            self.emit(events.RanksChanged("running"))
        elif isinstance(action, events.Restart) and is_member:
            if self.rank:
                self.rank.state = "stopping"
            job.later(self._become_ready)
        elif isinstance(action, (events.Hold, events.Release)) and self.rank:
            self.rank.held = isinstance(action, events.Hold)
        elif isinstance(action, events.Exclude) and self.number in action.nodes:
            self.rank = None
        elif isinstance(action, events.Readmit) and action.node == self.number:
            job.later(lambda: self.emit(events.Ready(unfit=self._check())))
        elif isinstance(action, events.TakeSnapshots):
            answer = events.Snapshots(action.round, (self._snapshot(),) if self.rank else ())
            job.later(lambda: self._answer(answer, decider), at_most=self.snapshot_time)
        elif isinstance(action, events.Finish) and self.state.phase is Phase.FINISHED:
            self.finish, self.finished_at, self.rank = action, job.now, None

    def diagnose(self, task):
        if self.diagnosis_time is None:
            self.record(self.number, task.on_error)
        elif self.diagnosis_time:
            self.job.later(lambda: self.record(self.number, task.run()), self.diagnosis_time)
        else:
            self.record(self.number, task.run())

    def train(self, peers_are_there):
        rank, now = self.rank, self.job.now
        if not (self.alive and rank and rank.state == "running") or rank.held:
            return
        if not peers_are_there:
            waits = Waits() if rank.stuck else Waits(now - rank.moved_at, all_pending=True)
            self.emit(events.Heartbeat(waits=(waits,)))
            return
        rank.step, rank.moved_at = rank.step + 1, now
        self.emit(events.Heartbeat(True, True, completed={rank.number: rank.step - rank.first_step}))
        if rank.step >= self.job.steps:
            rank.state = "saving"
            self._save(rank, now + self.last_save)

    def _save(self, rank, until):
        if self.rank is not rank or rank.state != "saving":
            return
        if self.job.now < until or rank.held:
            self.job.at(self.job.now + TICK, lambda: self._save(rank, until))
            return
        rank.state = "finished"
        self.emit(events.RanksChanged("finished"))
        ended = events.CommandEnded()
        self.job.at(self.job.now + self.exit_barrier, lambda: self.rank is rank and self.emit(ended))

    def _join(self):
        is_late = self.state.nodes[self.number].node.late
        self.emit(events.Ready(unfit=self._check() if is_late else None))

    def _check(self, members=(), replaceable=()):
        ranks = (members.index(self.number),) if members else ()
        lost = Finding("gpu-fault", "certain", f"{self.name} has lost a GPU.", ranks, (self.name,))
        return lost if not self.sound or (self.needs_repair and self.number in replaceable) else None

    def _become_ready(self):
        if self.rank and self.rank.held:
            self.job.later(self._become_ready)
        elif self.state.nodes[self.number].state is NodeState.STOPPING:
            self.rank = None
            self.emit(events.Ready())

    def _answer(self, answer, asker):
        if asker == self.number:
            self.record(asker, answer)
        elif self.alive:
            self.to_node_0.append(answer)

    def _snapshot(self):
        rank = self.rank
        waits = rank.state == "running" and not rank.stuck and rank.moved_at < self.job.now - TICK
        number, size = rank.step - rank.first_step + waits, len(rank.members)
        last = Collective("0", number, "all_reduce", "gloo", "scheduled" if waits else "completed")
        return RankSnapshot(
            rank.number,
            self.name,
            "running" if rank.state in ("stopping", "saving") else rank.state,
            size,
            frames=IN_A_CALL if waits else OWN_CODE,
            collectives=(last,) if number else (),
            groups={"0": Group.of(range(size))},
            waited=self.job.now - rank.moved_at if waits else None,
            timeout_in=rank.moved_at + self.timeout - self.job.now if waits and self.timeout else None,
        )


class Job:
    """With `echoes`, a rank raises once a peer's process is gone, as on Gloo. Without, it waits."""

    def __init__(self, random, nodes=3, spares=0, steps=100, echoes=False, **settings):
        self.random, self.steps, self.echoes = random, steps, echoes
        self.now, self.checkpoint = 0.0, 0
        self.settings = PolicySettings(
            **{"stall_after": 5.0, "min_nodes": nodes, "max_nodes": nodes, **WAITS, **settings}
        )
        self._due, self._order = [], itertools.count()
        self._nodes = [
            Node(f"node{at}", first_rank=at, addresses=(address(at),), node_rank=at) for at in range(nodes)
        ]
        self._nodes += [Node(f"node{nodes + at}", late=True, spare=True) for at in range(spares)]
        self.machines = [self._machine(number) for number in range(len(self._nodes))]
        self.node_0 = self.machines[NODE_0]

    def at(self, time, what):
        heapq.heappush(self._due, (time, next(self._order), what))

    def later(self, what, at_most=3.0):
        self.at(self.now + self.random.uniform(0, at_most), what)

    def add_machine(self, node_rank=None):
        if self.node_0.alive:
            number = len(self._nodes)
            self._nodes.append(Node(f"node{number}", late=True, node_rank=node_rank))
            self.machines.append(self._machine(number))
            self.node_0.record(number, events.Joined(self._nodes[-1]))

    def signal(self, machine, number=signal.SIGTERM):
        machine.emit(events.Signalled(number))

    def run(self, until=None, limit=1500.0):
        """Until every machine that could still end has ended."""
        while any(each.alive for each in self.machines) and not (until and until()):
            assert self.now < limit, [(each.name, each.state.phase) for each in self.machines if each.alive]
            self._tick()
        return self

    def _machine(self, number):
        return Machine(self, number, JobState.after_rendezvous(self._nodes, number, self.settings))

    def _tick(self):
        self.now += TICK
        while self._due and self._due[0][0] <= self.now:
            heapq.heappop(self._due)[2]()
        self._train()
        for machine in self.random.sample(self.machines, len(self.machines)):
            if machine is not self.node_0:
                self._carry(machine)
            if machine.alive:
                for action in machine.coordinator.decisions(self.now):
                    self._send(machine, action)
                    machine.carry_out(action, machine.number)

    def _train(self):
        def works(machine, attempt):
            rank = machine.rank
            return machine.alive and rank and (rank.attempt, rank.state) == (attempt, "running")

        moves = {}
        for machine in filter(lambda each: each.rank, self.machines):
            rank = machine.rank
            peers = [self.machines[node] for node in rank.members]
            moves[machine] = all(
                works(each, rank.attempt)
                and not (each.rank.stuck or each.rank.held or (each.cut_off and len(peers) > 1))
                for each in peers
            )
            gone = [
                each for each in peers if each.powered and not each.cut_off and not works(each, rank.attempt)
            ]
            if self.echoes and gone and rank.step > rank.first_step and not rank.stuck and machine.alive:
                self.later(lambda machine=machine, rank=rank: machine.rank is rank and machine.fail(ECHO), 1)
        for machine, moving in moves.items():
            machine.train(moving)
            if moving and machine.rank.step % CHECKPOINT_EVERY == 0 and machine.rank.step < self.steps:
                self.checkpoint = machine.rank.step

    def _send(self, machine, action):
        if machine is self.node_0 and isinstance(action, events.SharedAction):
            for node in audience(machine.state, action):
                if node != NODE_0:
                    self.machines[node].from_node_0.append(action)

    def _carry(self, machine):
        """Messages arrive in order, after a delay. Both ends notice the same of their link."""
        ends = ((self.node_0, machine), (machine, self.node_0))
        if not (machine.powered and self.node_0.powered) or machine.cut or machine.cut_off:
            link = Contact.SILENT if self.now - machine.heard_at > SILENT_AFTER else machine.link
        elif machine.killed or self.node_0.killed:
            link = Contact.HUNG_UP
        elif self.random.random() < 0.2:
            return
        else:
            machine.heard_at = self.now
            self._change_link(machine, Contact.CONNECTED, ends)
            while machine.to_node_0:
                self.node_0.record(machine.number, machine.to_node_0.popleft())
            while machine.from_node_0 and machine.alive:
                machine.record(NODE_0, action := machine.from_node_0.popleft())
                machine.carry_out(action, NODE_0)
            link = Contact.LEFT if machine.finish or self.node_0.finish else Contact.CONNECTED
        self._change_link(machine, link, ends)

    def _change_link(self, machine, link, ends):
        if machine.link not in (link, Contact.LEFT):
            machine.link = link
            for end, other in ends:
                end.record(other.number, events.ContactChanged(link, self.now - machine.heard_at))
