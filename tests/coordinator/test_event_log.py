from random import Random

from rankup.coordinator import event_log
from rankup.job import events
from tests.coordinator.model import RECOVER, Job


def test_the_file_replays_to_the_same_decisions_and_state(tmp_path):
    job = Job(Random(1), spares=1, **RECOVER)
    log = event_log.EventLog(tmp_path, job.node_0.state)
    job.node_0.coordinator.observers.append(log)
    job.at(15, job.machines[2].fail)
    job.at(35, lambda: setattr(job.machines[1], "powered", False))
    job.run()
    log.close()

    state, entries = event_log.read(tmp_path / event_log.NAME)
    decisions = list(event_log.replay(state, entries))
    assert all(entry.what == again for entry, again in decisions)
    assert {events.Restart, events.Exclude, events.Finish} <= {type(again) for _, again in decisions}
    assert state == job.node_0.state


def test_a_last_line_that_was_cut_off_is_left_out(tmp_path):
    job = Job(Random(1))
    log = event_log.EventLog(tmp_path, job.node_0.state)
    job.node_0.coordinator.observers.append(log)
    job.run()
    log.close()
    path = tmp_path / event_log.NAME
    path.write_text(path.read_text()[:-9])
    assert event_log.read(path)[1] == job.node_0.entries[:-1]
