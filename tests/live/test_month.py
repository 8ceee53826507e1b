"""A month in made-up time, with a stall and a restart every two hours. The quiet between them is skipped."""

import gc
import random
import sys
from types import FunctionType, ModuleType

from rankup.agent import directory
from rankup.coordinator import event_log
from rankup.job import events
from rankup.live import metrics
from rankup.live.notifications import Notifier
from rankup.live.status import RunIdentity
from tests.coordinator.model import Job

DAY, CYCLES_A_DAY = 86400, 12
LIMIT = 16 << 10


def memory_of(*roots):
    seen, waiting, size = set(), list(roots), 0
    while waiting:
        item = waiting.pop()
        if id(item) not in seen and not isinstance(item, (type, ModuleType, FunctionType)):
            seen.add(id(item))
            size += sys.getsizeof(item)
            waiting += gc.get_referents(item)
    return size


def test_memory_and_the_run_directory_stop_growing(tmp_path, monkeypatch):
    # So that a little output fills the logs.
    monkeypatch.setattr(directory, "PART_LIMIT", LIMIT)
    monkeypatch.setattr(event_log, "LIMIT", LIMIT)
    job = Job(random.Random(0), nodes=2, steps=10**9, max_restarts=10**6)
    state, worker, told = job.node_0.state, job.machines[1], {}
    run_directory = directory.RunDirectory(tmp_path)
    log = event_log.EventLog(run_directory.path, state)
    notifier = Notifier(lambda each: told.update({each.event: told.get(each.event, 0) + 1}))

    def keep_attempt(entry, state):
        if isinstance(entry.what, events.Restart):
            logs = run_directory.logs(state.attempt.number)
            logs.open()
            for _ in range(5):
                logs.log("rank-0").write(b"loss 0.1\n" * (LIMIT // 10))
            logs.close()
            run_directory.keep(logs, entry.what.report)

    job.node_0.coordinator.observers += [log, notifier, keep_attempt]

    def run_until(condition):
        job.run(until=condition, limit=job.now + 200)

    def cycle(start):
        run_until(lambda: len(state.attempt.completed) == 2)
        job.now = max(job.now, start)
        run_until(lambda: state.attempt.progress_at > start and not state.attempt.stall)
        worker.stick()
        run_until(lambda: state.attempt.stall)
        worker.stick(False)
        run_until(lambda: not state.attempt.stall)
        attempt = state.attempt.number
        worker.fail(f"ValueError: bad sample at {start}")
        run_until(lambda: state.attempt.number > attempt)

    sizes = {}
    for day in range(30):
        for number in range(CYCLES_A_DAY):
            cycle(day * DAY + number * DAY // CYCLES_A_DAY)
        for machine in job.machines:
            machine.entries.clear()
        if day in (19, 29):
            measured = metrics.measure(RunIdentity("", "", "", 0), state, job.now)
            sizes[day] = memory_of(state, worker.state, notifier, run_directory, measured)
    log.close()
    run_directory.writer.wait()

    assert told["restarted"] == 30 * CYCLES_A_DAY <= told["stalled"]
    assert sizes[29] < 1.02 * sizes[19] < 2 << 20
    files = [each for each in run_directory.path.rglob("*") if each.is_file()]
    logs = sum(each.stat().st_size for each in files if each.parent != run_directory.path)
    assert logs < directory.KEPT_ATTEMPTS * 4 * LIMIT
    # Each of the two files of events begins with the whole state.
    assert sum(each.stat().st_size for each in files) - logs < 8 * sizes[29]
