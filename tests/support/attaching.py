"""`rankup attach` on a job that a test has started."""

import json

from tests.support.processes import RANKUP, eventually


def attach(start, job, *options, **where):
    process = start(*RANKUP, "attach", job.pid, "--json", "--seconds=1", *options, **where)
    assert process.wait() in (0, 1), process.output
    report = json.loads(process.stdout)
    assert process.wait() == (report["status"] == "failed")
    return report


def attach_once_stalled(start, job, *options, **where):
    """On a busy machine a rank may still be on its way to the collective in which it will wait."""

    def stalled():
        report = attach(start, job, *options, **where)
        waits = any(each["waited"] for each in report["snapshots"])
        return report if waits else None

    return eventually(stalled, "a rank to wait", timeout=60)
