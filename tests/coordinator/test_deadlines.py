"""A diagnosis only adds to the report: without one the same things happen, a little later at most."""

from random import Random

import pytest

from rankup.coordinator import diagnosis, endings, stalls
from rankup.coordinator.coordinator import Coordinator
from rankup.job import events
from rankup.job.attempts import Phase, RasCounts, Waits
from rankup.job.collectives import Collective, Group
from rankup.job.settings import PolicySettings
from rankup.job.snapshots import RankSnapshot
from rankup.job.spec import Node
from rankup.job.stacks import Frame
from rankup.job.state import JobState
from tests.coordinator.model import IN_A_CALL, OWN_CODE, Job, raise_again, start_at_once

NEVER = 1e9
FAULTS = [
    ("snapshot_time", NEVER, "no snapshot has come from node0"),
    ("diagnosis_time", NEVER, "diagnosis has failed or is overdue"),
    ("diagnosis_time", None, "diagnosis has failed or is overdue"),
]


def training(name, value, **settings):
    job = Job(Random(1), 2, **settings)
    setattr(job.node_0, name, value)
    return job.run(until=lambda: job.checkpoint)


@pytest.mark.parametrize(("name", "value", "why"), FAULTS)
def test_a_stall_is_announced_and_ended_without_a_diagnosis(name, value, why):
    job = training(name, value, kill_after=20.0)
    job.machines[1].stick()
    stuck_at, finish = job.now, job.run().node_0.finish
    assert 20 <= job.node_0.finished_at - stuck_at < 22
    assert (finish.status, finish.report.cause) == (1, "insufficient-evidence")
    (stalled,) = (each for each in job.node_0.actions if isinstance(each, events.Stalled))
    assert why in stalled.note
    assert why in finish.report.findings[0].summary


@pytest.mark.parametrize("diagnosis_time", [NEVER, None])
def test_a_failure_is_restarted_without_a_diagnosis_and_keeps_its_traceback(diagnosis_time):
    job = training("diagnosis_time", diagnosis_time, max_restarts=1)
    job.machines[1].fail()
    failed_at, report = job.now, job.run().node_0.finish.report
    first = report.attempts[0]
    assert first.start + first.seconds - failed_at < endings.FAILING_TIME + 2
    assert (report.status, first.ranks) == ("ok", ())
    assert "bad sample" in report.warnings[0].traceback


class JobWithoutGroups:
    """Two ranks on one node, of which torch records nothing."""

    def __init__(self, frames):
        self.state = JobState.after_rendezvous([Node("node0", nproc=2)], 0, PolicySettings(kill_after=60.0))
        start_at_once(self.state)
        self.coordinator, self.now, self.actions = Coordinator(self.state, raise_again), 0, []
        self._ranks = tuple(RankSnapshot(rank, "node0", world_size=2, frames=frames[rank]) for rank in (0, 1))

    def run(self, seconds, still, counts_grow=False):
        """`still` says whether a rank's stack stands, while the other's moves."""
        for second in range(seconds):
            self.now += 1
            self._record(events.Heartbeat(code=True, waits=(Waits(still=second if still else 0.0),)))
            for action in self.coordinator.decisions(self.now):
                self.actions.append(action)
                if isinstance(action, events.TakeSnapshots):
                    ras = RasCounts(moved=counts_grow) if action.ras else None
                    self._record(events.Snapshots(action.round, self._ranks, ras=ras))
                elif task := diagnosis.task(action, self.state, self.now):
                    self._record(task.run())
        return [type(each) for each in self.actions if isinstance(each, (events.Stalled, events.Finish))]

    @property
    def ras_queries(self):
        return sum(isinstance(each, events.TakeSnapshots) and each.ras for each in self.actions)

    def _record(self, event):
        self.coordinator.record(self.now, 0, event)


IN_MPI = (Frame("/job/train.py", 9, "step", "total = comm.allreduce(loss)"),)


def test_a_job_without_groups_is_left_alone_while_its_stacks_move():
    job = JobWithoutGroups([IN_MPI, OWN_CODE])
    assert (job.run(600, still=False), job.ras_queries) == ([], 0)


def test_ras_is_asked_once_in_a_while_if_a_stack_stands_and_its_counts_grow():
    job = JobWithoutGroups([IN_MPI, OWN_CODE])
    assert job.run(600, still=True, counts_grow=True) == []
    assert 0 < job.ras_queries <= 600 / job.state.settings.stall_after


def test_a_job_without_groups_is_stalled_once_a_waiting_stack_and_the_counts_stand():
    job = JobWithoutGroups([IN_MPI, OWN_CODE])
    job.run(100, still=False)
    assert job.run(59, still=True) == [events.Stalled]
    job.run(3, still=False)
    assert not job.state.attempt.stall
    assert job.run(62, still=True)[-1] == events.Finish
    assert job.actions[-1].report.findings[0].ranks == (1,)


def test_a_command_without_ranks_is_never_stalled():
    job = JobWithoutGroups([(), ()])
    job.coordinator.record(0, 0, events.RanksChanged("absent"))
    late = job.state.settings.kill_after + stalls.DIAGNOSIS_TIME
    actions = [each for now in (late, 2 * late) for each in job.coordinator.decisions(now)]
    assert {type(each) for each in actions} == {events.TakeSnapshots, events.CloseRound}


def stuck(timeout, **settings):
    job = Job(Random(1), 2, **settings)
    job.node_0.timeout = timeout
    job.run(until=lambda: job.checkpoint).machines[1].stick()
    return job, job.now


def seen(job, kind):
    return [each.at for each in job.node_0.entries if isinstance(each.what, kind)]


@pytest.mark.parametrize("diagnosis_time", [0.0, NEVER, None])
@pytest.mark.parametrize("stall_after", [5.0, 3600.0, None])
@pytest.mark.parametrize("timeout", [60.0, 1000.0])
def test_under_recover_a_stall_ends_at_the_timeout_of_its_group(timeout, stall_after, diagnosis_time):
    job, stuck_at = stuck(timeout, recover=True, max_restarts=1, obeys_timeouts=True, stall_after=stall_after)
    job.node_0.diagnosis_time = diagnosis_time
    (restarted_at,) = seen(job.run(), events.Restart)
    assert timeout + 4 < restarted_at - stuck_at < timeout + 20
    assert bool(seen(job, events.Stalled)) == (stall_after == 5.0)
    assert job.node_0.finish.report.attempts[0].ranks == ((1,) if diagnosis_time == 0 else ())


@pytest.mark.parametrize(("timeout", "obeys_timeouts"), [(None, True), (10_000.0, True), (60.0, False)])
def test_a_stall_is_waited_out_where_no_timeout_counts(timeout, obeys_timeouts):
    job, stuck_at = stuck(timeout, recover=True, max_restarts=1, obeys_timeouts=obeys_timeouts)
    job.at(stuck_at + 1200, lambda: job.machines[1].stick(False))
    assert (job.run().node_0.finish.status, seen(job, events.Restart)) == (0, [])


@pytest.mark.parametrize(("kill_after", "ends_at"), [(None, 205), (20.0, 205), (400.0, 400)])
def test_a_stalled_group_counts_while_another_gets_on(kill_after, ends_at):
    settings = PolicySettings(kill_after=kill_after, obeys_timeouts=True)
    state = JobState.after_rendezvous([Node("node0", nproc=3)], 0, settings)
    start_at_once(state)
    coordinator, groups = Coordinator(state, raise_again), {"1": Group.of([0, 1])}
    done, waits = (
        Collective("1", 7, "all_reduce", "nccl", "completed"),
        Collective("1", 8, "all_reduce", "nccl"),
    )
    for now in range(1, 1000):
        coordinator.record(now, 0, events.Heartbeat(True, True, (Waits(now),), {2: now}))
        ranks = (
            RankSnapshot(
                0,
                "node0",
                "running",
                3,
                True,
                IN_A_CALL,
                (),
                (done, waits),
                groups,
                waited=now,
                timeout_in=200 - now,
            ),
            RankSnapshot(1, "node0", "running", 3, True, OWN_CODE, (), (done,), groups),
            RankSnapshot(2, "node0", "running", 3, True, OWN_CODE),
        )
        for action in coordinator.decisions(now):
            if isinstance(action, events.TakeSnapshots):
                coordinator.record(now, 0, events.Snapshots(action.round, ranks))
            elif task := diagnosis.task(action, state, now):
                coordinator.record(now, 0, task.run())
        if state.phase is Phase.FINISHED:
            break
    assert ends_at <= now <= ends_at + 2
    assert action.report.findings[0].ranks == (1,)


@pytest.mark.parametrize("all_wait", [True, False])
def test_connecting_times_out_only_if_no_rank_is_at_work(all_wait):
    state = JobState.after_rendezvous([Node("node0", nproc=2)], 0, PolicySettings(obeys_timeouts=True))
    start_at_once(state)
    connects = {"collectives": (Collective("0", 1, "", "nccl", "connecting"),), "timeout_in": 600.0}
    ranks = RankSnapshot(0, **connects), RankSnapshot(1, **(connects if all_wait else {}))
    for what in (events.TakeSnapshots(1), events.Snapshots(1, ranks), events.CloseRound()):
        Coordinator(state, raise_again).record(30.0, 0, what)
    assert state.attempt.times_out_at == (630.0 if all_wait else None)
