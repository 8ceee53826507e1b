"""What the policy decides after each kind of failure."""

import signal
from random import Random

import pytest

from rankup.coordinator.recovery import REQUEUE
from rankup.job import events
from tests.coordinator.model import RECOVER, Job


def training(nodes=3, **settings):
    job = Job(Random(1), nodes, **{**RECOVER, **settings})
    return job.run(until=lambda: job.checkpoint)


def in_every_attempt(job, machine, step, fault):
    """Run the job to its end, with `fault` whenever `machine` has trained up to `step`."""

    def strike():
        if machine.rank and machine.rank.step >= step(machine.rank):
            fault()

    return job.run(until=strike)


def attempts(job):
    return [(each.cause, each.nodes) for each in job.master.finish.report.attempts]


def statuses(job):
    return [each.finish and each.finish.status for each in job.machines]


ALL = ("node0", "node1", "node2")


@pytest.mark.parametrize(
    ("fault", "cause", "checked"),
    [
        (lambda machine: machine.fail(), "user-exception", False),
        (lambda machine: machine.fail("", -signal.SIGSEGV), "process-crashed", False),
        (lambda machine: machine.stick(), "rank-stalled", True),
    ],
)
def test_a_first_failure_is_kept_and_the_job_restarted(fault, cause, checked):
    job = training()
    fault(job.machines[1])
    report = job.run().master.finish.report
    assert (statuses(job), report.status) == ([0, 0, 0], "ok")
    assert attempts(job) == [(cause, ALL), ("healthy", ALL)]
    assert (report.warnings[0].cause, report.warnings[0].ranks) == (cause, (1,))
    assert report.attempts[0].lost_seconds > 0
    assert [each.check for each in job.master.actions if isinstance(each, events.Prepare)] == [True, checked]


def test_the_same_exception_at_the_same_step_stops_the_third_attempt():
    job = training()
    in_every_attempt(job, job.machines[1], lambda _: 15, job.machines[1].fail)
    assert attempts(job) == [("user-exception", ALL)] * 3
    assert statuses(job) == [1, 1, 1]
    assert all("bad sample" in each.finish.report.findings[0].traceback for each in job.machines)


def test_the_same_exception_is_restarted_while_the_job_gets_further():
    job = training()
    in_every_attempt(job, job.machines[1], lambda rank: rank.first_step + 25, job.machines[1].fail)
    assert len(attempts(job)) == 5
    assert statuses(job) == [0, 0, 0]


def test_crashes_at_one_place_after_equal_work_may_be_progress_and_are_restarted():
    job = training()

    def strike():
        rank = job.master.rank
        if rank and rank.step >= rank.first_step + 25:
            job.machines[rank.attempt % 3].fail("", -signal.SIGSEGV)

    assert (len(attempts(job.run(until=strike))), statuses(job)) == (5, [0, 0, 0])


def test_without_recover_every_restart_is_used_as_under_torchrun():
    job = training(recover=False, max_restarts=4)
    in_every_attempt(job, job.machines[1], lambda _: 15, job.machines[1].fail)
    assert (len(attempts(job)), statuses(job)) == (5, [1, 1, 1])


def test_a_cause_that_no_restart_cures_stops_the_job_at_once():
    job = training()
    job.machines[1].fail("RuntimeError: CUDA error: invalid device ordinal")
    assert (attempts(job.run()), statuses(job)) == ([("invalid-device", ALL)], [1, 1, 1])


def test_a_node_that_crashes_again_and_again_gives_way_to_a_spare():
    job = training(spares=1)
    bad = job.machines[1]
    in_every_attempt(job, bad, lambda rank: rank.first_step + 12, lambda: bad.fail("", -signal.SIGSEGV))
    assert attempts(job) == [*[("process-crashed", ALL)] * 3, ("healthy", ("node0", "node3", "node2"))]
    assert statuses(job) == [0, REQUEUE, 0, 0]


def test_a_node_that_fails_a_fresh_check_is_excluded():
    job = training(spares=1)
    job.machines[1].sound = False
    job.machines[1].stick()
    assert attempts(job.run()) == [("rank-stalled", ALL), ("healthy", ("node0", "node3", "node2"))]
    assert job.machines[1].finish.report.cause == "gpu-fault"


@pytest.mark.parametrize("seed", range(5))
def test_a_failed_preflight_ends_the_job_only_when_every_node_has_its_outcome(seed):
    job = Job(Random(seed), 3)
    job.machines[0].sound = False
    job.run()
    assert (statuses(job), sorted(job.machines[0].state.prepared)) == ([1, 1, 1], [0, 1, 2])


def test_a_spare_that_fails_its_check_gets_no_place():
    job = Job(Random(1), 2, spares=2, **RECOVER)
    job.machines[2].sound = False
    job.run(until=lambda: job.checkpoint).machines[1].powered = False
    assert attempts(job.run())[-1] == ("healthy", ("node0", "node3"))


def test_a_lost_node_is_replaced_by_one_that_comes_later():
    job = training()
    job.machines[1].powered = False
    job.at(job.now + 50, lambda: job.add_machine(node_rank=1))
    assert attempts(job.run()) == [("peer-unreachable", ALL), ("healthy", ("node0", "node3", "node2"))]


def test_with_no_node_to_take_its_place_every_other_asks_to_be_requeued():
    job = training()
    job.machines[1].powered = False
    assert statuses(job.run()) == [REQUEUE, None, REQUEUE]
    assert job.machines[2].finish.report.findings[0].hosts == ("node1",)


def test_an_elastic_job_shrinks_and_grows_again():
    job = training(min_nodes=2, steps=200)
    job.machines[1].powered = False
    job.at(job.now + 50, job.add_machine)
    assert [nodes for _, nodes in attempts(job.run())] == [
        ALL,
        ("node0", "node2"),
        ("node0", "node2", "node3"),
    ]
    assert job.master.state.restarts == 1


def test_a_lost_master_gives_75_within_a_minute():
    job = training(spares=1)
    job.master.powered, lost_at = False, job.now
    assert statuses(job.run()) == [None, REQUEUE, REQUEUE, REQUEUE]
    assert job.now - lost_at < 60


def test_a_node_that_was_given_up_and_comes_back_only_leaves():
    job = training(spares=1)
    job.machines[1].cut_off = True
    job.run(until=lambda: job.master.state.attempt.number == 2).machines[1].cut_off = False
    assert attempts(job.run())[1:] == [("healthy", ("node0", "node3", "node2"))]
    assert statuses(job) == [0, REQUEUE, 0, 0]


def test_a_silent_node_is_not_lost_while_the_collectives_go_on():
    job = training(spares=1, steps=400)
    job.machines[1].cut = True
    assert (attempts(job.run()), statuses(job)) == ([("healthy", ALL)], [0, 0, 0, 0])


@pytest.mark.parametrize("node", [0, 1])
def test_the_schedulers_signal_is_passed_on_and_nothing_restarts(node):
    job = training()
    job.signal(job.machines[node])
    assert (len(attempts(job.run())), statuses(job)) == (1, [143, 143, 143])


def test_a_script_that_exits_on_the_schedulers_warning_is_not_restarted():
    job = training()
    job.signal(job.master, signal.SIGUSR1)
    job.at(job.now + 5, lambda: job.master.fail("", 99))
    assert (len(attempts(job.run())), statuses(job)) == (1, [99, 99, 99])
