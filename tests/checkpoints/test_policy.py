"""What node 0 makes of a job's saves and restarts. The coordinator is real, and the ranks are not."""

import random
import signal
import struct
from dataclasses import replace

import pytest

from rankup.coordinator import checkpoints, reports
from rankup.job import events
from rankup.job.attempts import Phase
from rankup.job.training import Beginning, Fingerprint, TornCheckpoint, TrainingState
from rankup.report import Finding
from tests.coordinator.model import RECOVER, Job

JIT = {**RECOVER, "jit_checkpoint": True}


def weights(step, seed=0):
    """A random start, which each step moves a little."""
    start, way = random.Random(seed), random.Random(99)
    return Fingerprint(1, tuple(start.gauss(0, 1) + 0.004 * step * way.gauss(0, 1) for _ in range(128)))


def in_bfloat16(fingerprint):
    bits = (struct.unpack("I", struct.pack("f", each))[0] + 0x8000 for each in fingerprint.values)
    return Fingerprint(1, tuple(struct.unpack("f", struct.pack("I", each >> 16 << 16))[0] for each in bits))


def at(step, optimizer=True):
    return TrainingState(weights(step), step if optimizer else 0)


class Played:
    def __init__(self, first=0, **settings):
        self.job = Job(random.Random(0), nodes=2, steps=10**6, **(settings or RECOVER))
        self.state, self.first = self.job.node_0.state, first
        self.job.run(until=lambda: self.state.phase is Phase.RUNNING)

    def tell(self, *said):
        for event in said:
            self.job.node_0.emit(event)

    def begin(self, state, **more):
        self.tell(events.Begins(Beginning(state, **more)))
        self.job.run(until=lambda: not self.state.training.asked or self.state.phase is Phase.FINISHED)
        return self

    def save(self, step, state=None):
        self.tell(events.Saved(0, "/out/last.pt", step - self.first, state or at(step)))
        return self

    def crash(self, step):
        number = self.state.attempt.number
        self.job.node_0.fail(error="", status=-signal.SIGKILL)
        self.job.run(until=lambda: not self.state.is_running)
        self.tell(events.Trained(step - self.first, 2.0 * (step - self.first)))
        self.job.run(until=lambda: self.state.attempt.number > number or not self.job.node_0.alive)
        return self

    def write_parts(self, path, began, finished):
        self.tell(*(events.Saving(rank, path) for rank in began))
        self.tell(*(events.Saved(rank, path, 0) for rank in finished))
        return self

    @property
    def outcome(self):
        if finish := self.job.node_0.finish:
            return finish.report.cause
        first, *_, last = reports.of_job(self.state, self.job.now, None).attempts
        return last.resumed_step, first.steps_lost

    @property
    def said(self):
        return self.job.node_0.actions[-1].note


def saved_twice(**settings):
    return Played(**settings).begin(at(0)).save(20).save(40).crash(57)


@pytest.mark.parametrize(
    ("state", "outcome", "said"),
    [
        (at(40), (40, 17), "resumes at step 40; 17 steps lost"),
        (at(20), (20, 37), "resumes at step 20"),
        (at(40, optimizer=False), (40, 17), "the optimizer's state is lost"),
        (TrainingState(in_bfloat16(weights(40))), (40, 17), "the optimizer's state is lost"),
        (at(30), (30, 27), "resumes at step 30"),
        (TrainingState(weights(30), None), (None, None), "resumes."),
        (at(30, optimizer=False), (None, None), "cannot tell"),
        (TrainingState(Fingerprint(2, (1.0,))), (None, None), "cannot tell"),
        (TrainingState(None), (None, None), "cannot tell"),
        (at(0), "not-resumed", "has not resumed"),
        (TrainingState(weights(0, seed=1)), "not-resumed", "has not resumed"),
    ],
)
def test_what_a_restart_has_resumed(state, outcome, said):
    played = saved_twice().begin(state)
    assert (played.outcome, said in played.said) == (outcome, True)


def test_an_optimizer_without_state_resumes_fully_with_its_weights():
    played = Played().begin(at(0)).save(40, at(40, optimizer=False)).crash(57).begin(at(40, optimizer=False))
    assert played.said == "attempt 2 resumes at step 40; 17 steps lost."


def test_the_time_lost_includes_the_steps_that_are_taken_again():
    played = saved_twice()
    before = reports.of_job(played.state, played.job.now, None).attempts[0].lost_seconds
    after = reports.of_job(played.begin(at(40)).state, played.job.now, None).attempts[0].lost_seconds
    assert after - before == pytest.approx(17 * 2.0, abs=1.0)


@pytest.mark.parametrize("state", [at(0), TrainingState(weights(0, seed=1))])
def test_a_job_that_has_not_saved_may_start_again(state):
    assert Played().begin(at(0)).crash(7).begin(state).outcome == (0, 7)


def test_a_checkpoint_of_step_0_is_nothing_to_lose():
    assert Played().begin(at(0)).save(0).crash(7).begin(at(0)).outcome == (0, 7)


def test_max_restarts_alone_only_reports():
    played = saved_twice(max_restarts=3).begin(at(0))
    assert (played.outcome, "although the job has saved" in played.said) == ((0, 57), True)


def test_a_script_that_always_loads_one_old_checkpoint_is_stopped_once_it_has_saved_a_newer():
    played = Played(first=100).begin(at(100)).crash(105).begin(at(100))
    assert played.outcome == (100, 5)
    assert played.save(120).crash(125).begin(at(100)).outcome == "not-resumed"


@pytest.mark.parametrize(("path", "stops"), [("/out/last.pt", True), ("/out/initial.pt", False)])
def test_a_save_before_the_first_step_is_stopped_if_it_would_overwrite_a_checkpoint(path, stops):
    assert (saved_twice().begin(at(0), overwrites=path).outcome == "not-resumed") is stops


def test_the_next_training_of_a_script_is_no_fresh_start():
    played = Played().begin(at(0)).save(40).begin(TrainingState(weights(0, seed=1)))
    assert played.state.is_running
    assert played.crash(5).begin(TrainingState(weights(0, seed=2))).state.is_running


def set_aside(played):
    return next(
        each.torn for each in reversed(played.crash(1).job.node_0.actions) if isinstance(each, events.Start)
    )


@pytest.mark.parametrize("began", [(0, 1), (0,)])
def test_a_checkpoint_is_torn_unless_every_rank_has_finished_its_part(began):
    played = Played().write_parts("/out/step-10", (0, 1), (0, 1)).write_parts("/out/step-20", began, (0,))
    assert set_aside(played) == (TornCheckpoint("/out/step-20", "/out/step-10"),)


def test_a_script_may_save_on_rank_0_alone():
    assert set_aside(Played().write_parts("/out/a-1", (0,), (0,)).write_parts("/out/a-2", (0,), (0,))) == ()


def test_another_series_of_checkpoints_may_have_other_writers():
    played = Played().write_parts("/out/step-1", (0, 1), (0, 1)).write_parts("/out/best", (0,), (0,))
    assert set_aside(played) == ()


def test_the_whole_step_is_set_aside_where_a_part_of_it_is_torn():
    played = Played().write_parts("/out/10/model", (0,), (0,)).write_parts("/out/20/model", (0,), ())
    assert [each.path for each in set_aside(played)] == ["/out/20"]


def test_a_torn_save_over_the_only_checkpoint_stops_the_job():
    played = Played().write_parts("/out/last", (0, 1), (0, 1)).write_parts("/out/last", (0, 1), (0,))
    assert played.crash(1).outcome == "checkpoint-damaged"


@pytest.mark.parametrize(
    ("error", "restarts"),
    [
        ("RuntimeError: PytorchStreamReader failed reading zip archive: failed finding central directory", 0),
        # Another rank may still have been downloading it.
        ("safetensors_rust.SafetensorError: Error while deserializing header: MetadataIncompleteBuffer", 1),
    ],
)
def test_a_file_that_does_not_load_stops_the_job_only_if_it_is_surely_damaged(error, restarts):
    played = Played()
    first = played.state.attempt.number
    played.job.node_0.fail(error)
    played.job.run(until=lambda: played.state.attempt.number > first or not played.job.node_0.alive)
    assert played.state.attempt.number == first + restarts


@pytest.mark.parametrize(
    ("finding", "ranks"),
    [
        (Finding("process-crashed", "certain", "", (1,)), (0,)),
        (Finding("rank-stalled", "certain", "", (0,)), (1,)),
        (Finding("gpu-fault", "certain", "", hosts=("node0",)), (1,)),
        (Finding("ib-link-error", "likely", "", (0, 1), pairs=(("node0", "node1"),)), (0,)),
        (Finding("user-exception", "certain", "", (0, 1)), ()),
        (Finding("cuda-error", "certain", ""), ()),
        (Finding("non-finite", "certain", "", (1,)), ()),
        (Finding("collective-mismatch", "certain", "", (1,)), ()),
    ],
)
def test_only_a_rank_that_is_above_suspicion_is_asked_to_save(finding, ranks):
    state = Played(**JIT).begin(at(0)).state
    chosen, why_none = checkpoints.rescuers(state, finding)
    assert (chosen, bool(why_none)) == (ranks, not ranks)
    state.settings = replace(state.settings, jit_checkpoint=False)
    assert checkpoints.rescuers(state, finding) == ((), "")


@pytest.mark.parametrize(
    ("settings", "caught", "status"),
    [
        (JIT, events.Signalled(signal.SIGTERM), 75),
        (JIT, events.Signalled(signal.SIGUSR1, rank=1), 75),
        (JIT, events.Signalled(signal.SIGINT), 130),
        (RECOVER, events.Signalled(signal.SIGTERM), 143),
    ],
)
def test_a_signal_to_one_node_has_all_save_and_exit_with_75(settings, caught, status):
    job = Played(**settings).job
    job.machines[1].emit(caught)
    ends = [(each.finish.status, each.finish.last_save.by_all) for each in job.run().machines]
    assert ends == [(status, status == 75)] * 2
