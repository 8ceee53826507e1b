"""What the policy decides after each kind of failure."""

import signal
from random import Random

import pytest

from rankup.coordinator.recovery import REQUEUE
from rankup.job import events
from rankup.job.nodes import NodeState
from rankup.job.saving import SAVE_LIMIT
from tests.coordinator.model import RECOVER, Job, address

STATUS_12 = (
    "RuntimeError: NCCL error: remote process exited or there was a network error\nLast error:\n"
    "NET/IB: Got completion from peer {}<40123> with status=12 opcode=129 len=0 vendor err 129 (Recv)"
)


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
    return [(each.cause, each.nodes) for each in job.node_0.finish.report.attempts]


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
    report = job.run().node_0.finish.report
    assert (statuses(job), report.status) == ([0, 0, 0], "ok")
    assert attempts(job) == [(cause, ALL), ("healthy", ALL)]
    assert (report.warnings[0].cause, report.warnings[0].ranks) == (cause, (1,))
    assert report.attempts[0].lost_seconds > 0
    assert [each.check for each in job.node_0.actions if isinstance(each, events.Prepare)] == [True, checked]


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
        rank = job.node_0.rank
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


def test_a_node_that_crashes_again_and_again_is_replaced_by_a_spare():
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
    assert job.node_0.state.restarts == 1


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
    job.signal(job.node_0, signal.SIGUSR1)
    job.at(job.now + 5, lambda: job.node_0.fail("", 99))
    assert (len(attempts(job.run())), statuses(job)) == (1, [99, 99, 99])


@pytest.mark.parametrize("fault", ["powered", "killed"])
def test_a_node_whose_ranks_have_finished_is_not_missed(fault):
    job = training(nodes=2, kill_after=600.0)
    job.node_0.last_save, job.machines[1].exit_barrier = 60.0, 300.0
    job.run(until=lambda: job.node_0.state.nodes[1].state is NodeState.FINISHED)
    setattr(job.machines[1], fault, fault == "killed")
    assert (attempts(job.run()), job.node_0.finish.status) == ([("healthy", ALL[:2])], 0)


def test_a_node_that_does_not_stop_gets_the_time_for_a_save_and_is_then_replaced():
    job = training(spares=1)
    job.machines[2]._become_ready = lambda: None
    job.machines[1].fail()
    failed_at = job.now
    job.run(until=lambda: job.node_0.state.attempt.number == 2)
    assert SAVE_LIMIT < job.now - failed_at < SAVE_LIMIT + 120
    assert job.node_0.state.members == (0, 1, 3)


def checks(job):
    return [each.replaceable for each in job.node_0.actions if isinstance(each, events.Prepare)]


@pytest.mark.parametrize("settings", [RECOVER, {"max_restarts": 1}])
def test_a_node_that_would_slow_all_down_is_replaced_before_the_first_attempt(settings):
    job = Job(Random(1), 3, spares=1, **settings)
    job.machines[1].needs_repair, job.machines[3].check_time = True, 60.0
    assert attempts(job.run()) == [("healthy", ("node0", "node3", "node2"))]
    assert checks(job) == [(1, 2), ()]


@pytest.mark.parametrize(("recover", "nodes"), [(True, ("node0", "node2")), (False, ALL)])
def test_the_job_shrinks_rather_than_slow_down_only_under_recover(recover, nodes):
    job = Job(Random(1), 3, min_nodes=2, max_restarts=1, recover=recover)
    job.machines[1].needs_repair = True
    assert attempts(job.run()) == [("healthy", nodes)]


def test_all_are_slowed_down_after_all_if_the_spare_is_unfit():
    job = Job(Random(1), 3, spares=1, **RECOVER)
    spare = job.machines[3]
    job.machines[1].needs_repair, spare.sound, spare.check_time = True, False, 60.0
    assert attempts(job.run()) == [("healthy", ALL)]
    assert checks(job) == [(1, 2), ()]


def fail_transfers(job, pairs):
    """In one attempt after another, the first node of a pair gets no answer from the second."""
    for number, (reporter, peer) in enumerate(pairs, 1):
        machine = job.machines[reporter]
        job.run(
            until=lambda at=number, each=machine: each.rank and each.rank.attempt == at and job.checkpoint
        )
        machine.fail(STATUS_12.format(address(peer)))
    return [nodes for _, nodes in attempts(job.run())]


@pytest.mark.parametrize(
    ("pairs", "members"),
    [
        ([(1, 2)] * 3, ALL),
        ([(1, 2), (2, 1)], ALL),
        ([(1, 2), (0, 2)], ("node0", "node1", "node3")),
        # Its peer is no node of the job, as far as rankup knows.
        ([(1, 77)] * 2, ALL),
    ],
)
def test_after_status_12_only_the_end_that_several_pairs_share_is_excluded(pairs, members):
    job = training(spares=1)
    assert fail_transfers(job, pairs)[-1] == members
    first = job.node_0.finish.report.attempts[0]
    assert (first.cause, len(first.hosts)) == ("ib-link-error", 2)
