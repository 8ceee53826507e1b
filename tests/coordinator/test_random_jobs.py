"""The policy's rules, over seeded jobs with faults in random order. Set SEEDS for more."""

import os
import signal
from collections import Counter
from random import Random

from rankup.coordinator import event_log
from rankup.coordinator.recovery import REQUEUE
from rankup.job import events
from rankup.job.nodes import Contact, Role
from tests.coordinator.model import RECOVER, TICK, Job

SEEDS = range(int(os.environ.get("SEEDS", 150)))
HARM = (events.Restart, events.Exclude, events.KillRanks, events.FailAttempt)


def draw_job(random, **fixed):
    nodes = random.randint(1, 4)
    settings = random.choice([{}, {"max_restarts": 2}, RECOVER, RECOVER, RECOVER])
    if settings and nodes > 1:
        settings = {**settings, "spares": random.randint(0, 2), "min_nodes": random.choice([1, nodes, nodes])}
    return Job(random, nodes, echoes=random.random() < 0.5, **{"steps": 60, **settings, **fixed})


def for_a_while(job, at, seconds, change):
    job.at(at, lambda: change(True))
    job.at(at + seconds, lambda: change(False))


def add_fault(job):
    random = job.random
    machine, at = random.choice(job.machines), random.uniform(0, 45)
    # The control connection is cut with the rest, and often comes back too late.
    faults = {
        "raises": machine.fail,
        "crashes": lambda: machine.fail("", -signal.SIGSEGV),
        "hangs": machine.stick,
        "loses a GPU": lambda: (setattr(machine, "sound", False), machine.stick()),
        "loses power": lambda: setattr(machine, "powered", False),
        "is killed": lambda: setattr(machine, "killed", True),
        "is cut off": lambda: for_a_while(
            job, job.now, random.uniform(1, 60), lambda on: setattr(machine, "cut_off", on)
        ),
        "is signalled": lambda: job.signal(machine),
    }
    if job.settings.restarts and job.settings.max_nodes > 1:
        faults["is added"] = lambda: job.add_machine(random.choice([None, 1]))
    job.at(at, faults[random.choice(list(faults))])


def test_lost_contact_and_slow_ranks_harm_no_job():
    for seed in SEEDS:
        job = draw_job(random := Random(seed))
        members = job.machines[: job.settings.max_nodes]
        job.run(until=lambda members=members: all(each.rank for each in members))
        # Silence while the collectives stand is a lost node, so each job has one of the two.
        cuts = random.random() < 0.5
        for machine in random.choices(members, k=3):
            if cuts:
                at, seconds = job.now + random.uniform(0, 25), random.uniform(0, 60)
                for_a_while(job, at, seconds, lambda on, machine=machine: setattr(machine, "cut", on))
            else:
                for_a_while(job, job.now + random.uniform(0, 25), random.uniform(0, 6), machine.stick)
        job.run()
        for machine in members:
            assert not [each for each in machine.actions if isinstance(each, HARM)], seed
            assert (machine.finish.status, machine.finish.report.status) == (0, "ok"), seed


def test_the_rules_hold_in_any_order_of_faults():
    seen = Counter()
    for seed in SEEDS:
        job = draw_job(Random(seed), kill_after=20.0)
        for machine in job.machines if seed % 2 else ():
            machine.snapshot_time = job.random.choice([TICK, 30.0, 1e9])
            machine.diagnosis_time = job.random.choice([0.0, 30.0, 1e9, None])
        for _ in range(job.random.randint(1, 4)):
            add_fault(job)
        job.node_0.coordinator.observers.append(Rules(job, seed))
        job.run()
        assert_a_sound_ending(job, seed)
        for machine in job.machines:
            for entry, decision in event_log.replay(machine.opening, machine.entries):
                assert entry.what == decision, seed
        finish = job.node_0.finish
        seen[finish and (finish.status, len(finish.report.attempts) > 1)] += 1
    assert all(seen[each] for each in [(0, True), (1, False), (REQUEUE, False), (143, False), None]), seen


class Rules:
    """Watches node 0's decisions, with a view of the machines that node 0 lacks."""

    def __init__(self, job, seed):
        self.job, self.seed, self.members, self.given_up = job, seed, (), set()

    def __call__(self, entry, state):
        action, machines, seed = entry.what, self.job.machines, self.seed
        if isinstance(action, (events.Restart, events.Start)):
            assert not state.signal, seed
            assert state.restarts <= state.settings.max_restarts, seed
        if isinstance(action, events.Exclude):
            self.given_up.update(action.nodes)
            for node in action.nodes if action.lost else ():
                assert machines[node].link is not Contact.CONNECTED, seed
        if isinstance(action, events.Readmit):
            self.given_up.remove(action.node)
        if isinstance(action, events.Start):
            stale = [each.rank for each in machines if each.alive and each.rank]
            assert all(rank.held or rank.state == "finished" for rank in stale), seed
            members = state.members
            assert state.settings.min_nodes <= len(members) <= state.settings.max_nodes, seed
            assert members[0] == 0, seed
            assert self.given_up.isdisjoint(members), seed
            assert not any(machines[node].rank for node in members), seed
            if len(members) >= len(self.members):
                kept = [node for node in self.members if node in members]
                assert all(members.index(node) == self.members.index(node) for node in kept), seed
            self.members = members


def assert_a_sound_ending(job, seed):
    node_0 = job.node_0
    for machine in filter(lambda each: each.finish, job.machines):
        status, report = machine.finish.status, machine.finish.report
        assert (status == 0) == (report.status == "ok") == (not report.findings), seed
        assert status != REQUEUE or job.settings.recover, seed
        if status == 0 and machine.state.nodes[machine.number].role is Role.ACTIVE:
            steps = [each.what for each in machine.entries if isinstance(each.what, events.CommandEnded)]
            assert steps, seed
    if node_0.finish:
        numbers = [each.number for each in node_0.finish.report.attempts]
        assert numbers == list(range(1, len(numbers) + 1)), seed
