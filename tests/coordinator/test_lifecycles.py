"""The tables of states under seeded random events, with snapshots and diagnoses that are late, or raise.

Set SEEDS for more.
"""

import copy
import os
import signal
from random import Random

import pytest

from rankup.coordinator import diagnosis, endings, event_log, membership, stalls
from rankup.coordinator.coordinator import Coordinator
from rankup.job import events
from rankup.job.attempts import ATTEMPT, Phase, Waits
from rankup.job.collectives import Collective
from rankup.job.failures import ProcessFailure
from rankup.job.lifecycle import IllegalTransitionError, Lifecycle
from rankup.job.nodes import NODE, NODE_0, Contact, NodeState
from rankup.job.settings import PolicySettings
from rankup.job.snapshots import RankSnapshot
from rankup.job.spec import Node
from rankup.job.state import JobState, Preparation
from rankup.report import Finding
from tests.coordinator.model import IN_A_CALL, OWN_CODE, raise_again

SEEDS = range(int(os.environ.get("SEEDS", 300)))


class RandomJob:
    """Node 0's coordinator. Its nodes mostly obey, in their own time, and also say things out of turn."""

    def __init__(self, seed):
        random = self.random = Random(seed)
        size = random.randint(1, 4)
        settings = PolicySettings(
            stall_after=random.choice([2.0, 30.0]),
            kill_after=random.choice([None, 5.0, 40.0]),
            max_restarts=random.choice([0, 20, 20]),
            recover=random.random() < 0.7,
            min_nodes=random.randint(1, size),
            max_nodes=size,
            replace_within=60.0,
            outage_limit=60.0,
        )
        nodes = [Node(f"node{at}", first_rank=at) for at in range(size)]
        nodes += [Node(f"node{size}", late=True)] * (settings.restarts and random.random() < 0.5)
        self.state = JobState.after_rendezvous(nodes, NODE_0, settings)
        self.opening, self.entries = copy.deepcopy(self.state), []
        self.coordinator = Coordinator(self.state, raise_again)
        self.coordinator.observers += [lambda entry, _: self.entries.append(entry), self._note_transitions]
        self.now, self.transitions, self._before, self._due = 0.0, set(), {}, []
        self._lateness, self._raising = random.choice([0.0, 0.1, 0.9]), random.choice([0.0, 0.3, 1.0])
        self._noise = random.choice([0.05, 0.3])
        self._note_transitions(None, self.state)
        for node in self.state.nodes:
            self._answer(node, events.Ready())

    def step(self):
        self.now += self.random.choice([0.1, 0.5, 0.5, 2.0, 7.0])
        due = [each for each in self._due if each[0] <= self.now]
        self._due = [each for each in self._due if each[0] > self.now]
        for _, node, event in due:
            self.coordinator.record(self.now, node, event)
        while self.random.random() < self._noise:
            self._say_anything()
        for action in self.coordinator.decisions(self.now):
            self._obey(action)

    def _answer(self, node, event, lateness=0.02):
        late = self.random.choice([12.0, 100.0, 1e9]) if self.random.random() < lateness else 0.0
        self._due.append((self.now + self.random.uniform(0, 1) + late, node, event))

    def _obey(self, action):
        random, state = self.random, self.state
        if task := diagnosis.task(action, state, self.now):
            self._answer(
                NODE_0, task.on_error if random.random() < self._raising else task.run(), self._lateness
            )
        for node in state.active:
            if isinstance(action, events.TakeSnapshots):
                self._answer(node, events.Snapshots(action.round, self._snapshots(node)), self._lateness)
            elif isinstance(action, events.Prepare):
                outcome = Preparation(self._finding(node) if random.random() < 0.08 else None)
                self._answer(node, events.Prepared(action.number, outcome), 0.02 if node else 0.0)
            elif isinstance(action, events.Start):
                self._answer(node, events.RanksChanged("running"), 0.2)
            elif isinstance(action, events.Restart):
                self._answer(
                    node, events.Ready(unfit=self._finding(node) if random.random() < 0.15 else None)
                )
                if node and random.random() < 0.15:
                    self._answer(node, events.ContactChanged(Contact.LEFT))

    def _say_anything(self):
        random, state = self.random, self.state
        node = random.choice(list(state.nodes))
        how, status = random.choice([("raised", 1), ("exited", -signal.SIGSEGV), ("vanished", 1)])
        failure = ProcessFailure(how, f"node{node}", node, status, fatal=random.random() < 0.7)
        waits = Waits(random.choice([0.0, 3.0, 50.0]), random.random() < 0.5, random.choice([0.0, 50.0]))
        moved = random.random() < 0.3, random.random() < 0.3
        weighted = [
            (3, events.Ready(unfit=random.choice([None, None, self._finding(node)]))),
            (5, events.RanksChanged(random.choice(["absent", "running", "finished"]))),
            (2, events.CommandEnded()),
            (2, events.Failed(failure)),
            (1, events.LauncherRestarted()),
            (1, events.Snapshots(random.randint(0, 5), self._snapshots(node))),
            (0.3, events.Signalled(random.choice([signal.SIGTERM, signal.SIGUSR1]))),
            (3 * bool(node), events.ContactChanged(random.choice(list(Contact)), random.choice([0.0, 20.0]))),
            (2 * state.settings.restarts, events.Joined(Node(f"node{len(state.nodes)}", late=True))),
            (6, events.Heartbeat(*moved, (waits,), {node: random.randint(0, 9)})),
        ]
        ((_, event),) = random.choices(weighted, [weight for weight, _ in weighted])
        if isinstance(event, events.Joined):
            node = len(state.nodes)
            self._answer(node, events.Ready(unfit=random.choice([None, None, self._finding(node)])), 0.3)
        self.coordinator.record(self.now, node, event)

    def _snapshots(self, node):
        rank, size = self.state.nodes[node].node.first_rank, len(self.state.members)
        call = Collective("0", 1, "all_reduce", "gloo")
        frames, calls = self.random.choice([(OWN_CODE, ()), (IN_A_CALL, (call,))])
        state = self.random.choice(["running"] * 5 + ["exiting", "dead"])
        return (RankSnapshot(rank, f"node{node}", state, size, frames=frames, collectives=calls),)

    def _finding(self, node):
        hosts = (f"node{node}", f"node{node + 1}")[: self.random.randint(1, 2)]
        return Finding("gpu-fault", "certain", "A GPU is lost.", hosts=hosts)

    def _note_transitions(self, entry, state):
        now = {"attempt": state.phase, **{number: each.state for number, each in state.nodes.items()}}
        for key, old in self._before.items():
            again = key == "attempt" and isinstance(entry.what, events.Prepare)
            if now[key] is not old or again:
                self.transitions.add((old, now[key]))
        self._before = now


def overdue(state, now):
    """The deadlines that have passed without effect."""
    attempt, settings, waited = state.attempt, state.settings, now - state.phase_since
    phase, kill_after = state.phase, settings.kill_after
    has_ranks = any(state.nodes[node].state is NodeState.RUNNING for node in state.active)
    still_for = now - max(attempt.progress_at, attempt.movement_at)
    undiagnosed_after = settings.patience + stalls.DIAGNOSIS_TIME
    is_stalled = phase is Phase.RUNNING and has_ranks and still_for > undiagnosed_after
    # Once every command has exited, the last snapshots and the diagnosis of a failure are waited for.
    is_stalled &= not (endings.all_ended(state, now) or endings.is_left_to_silent_nodes(state, now))
    passed = {
        "assembling": phase is Phase.ASSEMBLING and waited > 2 * settings.replace_within,
        "preparing": phase is Phase.PREPARING and NODE_0 in state.prepared and now - state.prepared_at > 180,
        "failing": phase is Phase.FAILING and waited > endings.FAILING_TIME,
        "snapshots": state.is_running and stalls.is_asking(state) and now - attempt.round.asked_at > 8,
        "signal": phase is not Phase.FINISHED
        and state.signal
        and now - state.signal.at > endings.FAILING_TIME,
        "--kill-after": is_stalled and kill_after is not None and still_for > kill_after,
        "--stall-after": is_stalled and not attempt.stall and not attempt.check.min_wait,
    }
    return [name for name, has_passed in passed.items() if has_passed]


def test_no_transition_is_illegal_and_every_deadline_fires(monkeypatch):
    # So that a node which never stops is given up within the time that a job is played for.
    monkeypatch.setattr(membership, "SAVE_LIMIT", 0.0)
    seen = set()
    for seed in SEEDS:
        job = RandomJob(seed)
        while job.state.phase is not Phase.FINISHED and job.now < 600:
            job.step()
            assert not overdue(job.state, job.now), seed
        assert all(entry.what == again for entry, again in event_log.replay(job.opening, job.entries)), seed
        seen |= job.transitions
    tables = (ATTEMPT.transitions, NODE.transitions)
    assert seen == {(old, new) for table in tables for old, row in table.items() for new in row}


def test_a_transition_that_the_table_lacks_is_refused():
    with pytest.raises(IllegalTransitionError, match="node: READY cannot follow LOST"):
        NODE.move(NodeState.LOST, NodeState.READY)


def test_a_table_needs_a_row_for_every_state():
    with pytest.raises(ValueError, match="no row for PREPARING"):
        Lifecycle("attempt", {Phase.ASSEMBLING: {}})
