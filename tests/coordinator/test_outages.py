"""A node is given up only when that gains something, and only once its ranks are held."""

from random import Random

import pytest

from rankup.coordinator import contact
from rankup.coordinator.recovery import REQUEUE
from rankup.job import events
from rankup.job.nodes import NodeState
from rankup.job.training import Checkpoint
from tests.coordinator.model import RECOVER, WAITS, Job

ALL = ("node0", "node1", "node2")
WITH_THE_SPARE = ("node0", "node3", "node2")


def training(nodes=3, seed=1, **settings):
    job = Job(Random(seed), nodes, **{**RECOVER, "kill_after": None, **settings})
    return job.run(until=lambda: job.checkpoint)


def cut_off(job, node, seconds):
    job.machines[node].cut_off = True
    job.at(job.now + seconds, lambda: setattr(job.machines[node], "cut_off", False))


def members(job):
    return [each.nodes for each in job.node_0.finish.report.attempts]


def statuses(job):
    return [each.finish and each.finish.status for each in job.machines]


def times_of(machine, kind):
    return [each.at for each in machine.entries if isinstance(each.what, kind)]


@pytest.mark.parametrize("seconds", [5, 9, 13, 16, 45, 85])
@pytest.mark.parametrize("seed", range(3))
def test_an_outage_that_heals_costs_only_its_time(seconds, seed):
    job = training(seed=seed)
    cut_off(job, 1, seconds)
    assert (members(job.run()), statuses(job)) == ([ALL], [0, 0, 0])
    held, released = (times_of(job.machines[1], kind) for kind in (events.Hold, events.Release))
    assert len(held) == len(released) == (seconds > 8)


@pytest.mark.parametrize("settings", [{"spares": 1, "max_restarts": 1}, {"min_nodes": 2, "max_restarts": 1}])
def test_with_no_restart_left_a_spare_or_a_smaller_job_gains_nothing(settings):
    job = training(**settings)
    job.machines[2].fail()
    job.run(until=lambda: job.node_0.state.attempt.number == 2 and job.node_0.state.attempt.has_trained)
    cut_off(job, 1, 30)
    assert (members(job.run()), job.node_0.finish.status) == ([ALL, ALL], 0)


def test_one_spare_gains_nothing_where_two_nodes_are_missing():
    job = training(spares=1)
    cut_off(job, 1, 30)
    cut_off(job, 2, 30)
    assert (members(job.run()), statuses(job)) == ([ALL], [0, 0, 0, 0])


def test_the_job_is_requeued_once_the_wait_is_over():
    job = training()
    job.machines[1].powered, lost_at = False, job.now
    assert statuses(job.run()) == [REQUEUE, None, REQUEUE]
    assert 0 <= job.node_0.finished_at - lost_at - WAITS["outage_limit"] < 3
    assert job.node_0.finish.report.findings[0].hosts == ("node1",)


def test_the_others_wait_longer_for_a_silent_node_0_and_not_at_all_for_one_that_is_gone():
    silent, gone = training(spares=1), training()
    silent.node_0.powered, gone.node_0.killed, lost_at = False, True, silent.now
    assert statuses(silent.run()) == [None, REQUEUE, REQUEUE, REQUEUE]
    assert WAITS["outage_limit"] < silent.now - lost_at < WAITS["outage_limit"] + 45
    assert statuses(gone.run()) == [None, REQUEUE, REQUEUE]
    assert gone.now - lost_at < 20
    assert not times_of(gone.machines[1], events.Hold)


def test_a_spare_is_no_gain_while_the_only_checkpoint_is_unfinished():
    job = training(spares=1)
    job.node_0.state.training.saves.append(Checkpoint("/out/last", 1, expected={0, 1}, finished={0}))
    cut_off(job, 1, 40)
    assert members(job.run()) == [ALL]


def test_a_node_holds_its_ranks_before_its_place_is_given_away_and_then_only_leaves():
    job = training(spares=1)
    cut_at = job.now
    cut_off(job, 1, 40)
    assert (members(job.run()), statuses(job)) == ([ALL, WITH_THE_SPARE], [0, REQUEUE, 0, 0])
    stale, (expected,), (given_up,) = (
        job.machines[1],
        *(times_of(job.node_0, kind) for kind in (events.ExpectRestart, events.FailAttempt)),
    )
    assert expected < times_of(stale, events.Hold)[0] < given_up - 2 < cut_at + contact.LOST_AFTER
    assert not times_of(stale, events.Release)


def test_a_node_that_was_frozen_holds_its_ranks_before_it_heeds_any_order():
    job = training()
    machine = job.machines[1]
    machine.record(1, events.Woke(30.0, 3.0))
    assert [type(each) for each in machine.coordinator.decisions(job.now)] == [events.Hold]
    woke_at = job.now
    assert statuses(job.run()) == [0, 0, 0]
    assert times_of(machine, events.Release) == [woke_at + 3]


@pytest.mark.parametrize("sound", [True, False])
def test_a_node_that_comes_back_takes_a_free_place_if_it_passes_the_preflight(sound):
    job = training(min_nodes=2, steps=200)
    job.machines[1].sound = sound
    cut_off(job, 1, 40)
    again = [("node0", "node2", "node1")] if sound else []
    assert members(job.run()) == [ALL, ("node0", "node2"), *again]
    assert statuses(job) == [0, 0 if sound else REQUEUE, 0]


def test_a_node_that_comes_back_after_the_ranks_have_failed_gets_its_own_place():
    job = training()
    cut_off(job, 1, 50)
    job.at(job.now + 5, job.machines[2].fail)
    assert (members(job.run()), statuses(job)) == ([ALL, ALL], [0, 0, 0])


@pytest.mark.parametrize("fault", ["powered", "killed"])
def test_node_0_is_not_missed_once_its_ranks_have_finished(fault):
    job = training(nodes=2)
    saving = job.machines[1]
    saving.last_save, job.node_0.exit_barrier = 200.0, 300.0
    job.run(until=lambda: saving.state.nodes[0].state is NodeState.FINISHED)
    setattr(job.node_0, fault, fault == "killed")
    assert statuses(job.run()) == [None, 0]
    assert not times_of(saving, events.Hold)


def test_node_0_waits_for_a_node_that_is_held_in_its_last_save():
    job = training(nodes=2, spares=1)
    job.node_0.last_save, job.machines[1].last_save = 5.0, 30.0
    job.run(until=lambda: job.node_0.rank.state == "saving")
    cut_off(job, 1, 60)
    assert (members(job.run()), statuses(job)) == ([ALL[:2]], [0, 0, 0])
