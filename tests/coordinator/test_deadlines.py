"""A diagnosis only adds to the report: without one the same things happen, a little later at most."""

from random import Random

import pytest

from rankup.coordinator import diagnosis, endings, stalls
from rankup.coordinator.coordinator import Coordinator
from rankup.job import events
from rankup.job.attempts import RasCounts, Waits
from rankup.job.settings import PolicySettings
from rankup.job.snapshots import RankSnapshot
from rankup.job.spec import Node
from rankup.job.stacks import Frame
from rankup.job.state import JobState
from tests.coordinator.model import OWN_CODE, Job, raise_again, start_at_once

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
            self._record(events.Heartbeat(code=True, waits=Waits(still=second if still else 0.0)))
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
