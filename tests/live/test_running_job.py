"""A real job on two hosts, seen through status, --on-event, --metrics-file and history."""

import json
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.released.stored import LATEST, assert_has_keys, metric_labels, read_json
from tests.render.samples import has_control_characters
from tests.support.needs import needs_gloo_recorder
from tests.support.processes import RANKUP, eventually

JOB = Path(__file__).with_name("jobs") / "switched.py"


def events(directory):
    path = directory / "events"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def samples(directory, name):
    families = text_string_to_metric_families((directory / "job.prom").read_text())
    return [each for family in families for each in family.samples if each.name == name and each.value]


def metrics_state(directory):
    (sample,) = samples(directory, "rankup_job_state")
    return sample.labels["state"]


@needs_gloo_recorder
def test_a_job_that_stalls_fails_and_finishes(make_hosts, runs, start, statuses, tmp_path):
    hosts = make_hosts(2)
    options = ("--no-check", "--stall-after=3", "--max-restarts=1", "--on-event=cat >> events")
    words = (*options, "--metrics-file=job.prom", "--nnodes=2", "--master-addr=node0")
    nodes = [runs.node(*words, "--node-rank=0", JOB, host=hosts[0])]
    assert statuses.until(hosts[0], bool)["state"] == "starting"
    nodes.append(runs.node(*words, "--node-rank=1", JOB, host=hosts[1]))

    status = statuses.until(hosts[1], lambda status: status["collectives_per_second"] > 0)
    assert (status["state"], status["attempt"], status["run"]["host"]) == ("running", 1, "node1")
    assert [(each["rank"], each["host"]) for each in status["ranks"]] == [(0, "node0"), (1, "node1")]
    assert all(each["place"].startswith("switched.py:") for each in status["ranks"])
    assert status["collectives_per_second"] <= 55
    watcher = start(*RANKUP, "status", "--watch", "--json", host=hosts[1])

    (tmp_path / "hang").touch()
    status = statuses.until(hosts[1], lambda status: status["state"] == "stalled" and status["waits"])
    assert (status["reason"]["cause"], status["reason"]["ranks"]) == ("rank-stalled", [1])
    assert [(each["ranks"], each["waits_for"]) for each in status["waits"]] == [([0], [1])]
    assert [each["function"] for each in status["ranks"]] == ["<module>", "load_batch"]
    assert "Waiting: rank 0 for rank 1, in all_reduce #" in statuses.run(hosts[0]).stdout
    eventually(lambda: metrics_state(tmp_path) == "stalled")
    (blamed,) = samples(tmp_path, "rankup_rank_stalled")
    assert blamed.labels == {"run": status["run"]["id"], "host": "node1", "rank": "1"}
    assert_has_keys(status, read_json(LATEST / "status.json"))
    assert_has_keys(metric_labels(tmp_path / "job.prom"), metric_labels(LATEST / "metrics.prom"))

    watcher.wait_for('"state": "stalled"')
    (tmp_path / "hang").unlink()
    eventually(lambda: events(tmp_path)[-1]["event"] == "resumed")
    (tmp_path / "raise").touch()
    status = statuses.until(hosts[0], lambda status: status["attempt"] == 2)
    assert "user-exception" in [each["cause"] for each in status["earlier"]]
    assert not has_control_characters(statuses.run(hosts[0]).stdout)
    (tmp_path / "end").touch()
    assert [each.wait() for each in (*nodes, watcher)] == [0, 0, 0]
    assert {json.loads(line)["run"]["id"] for line in watcher.stdout.splitlines()} == {status["run"]["id"]}
    assert "the job has ended" in watcher.stderr

    # On a busy machine the start of an attempt can count as a stall too, and a rank as slow.
    told = [each for each in events(tmp_path) if each["event"] not in ("stalled", "resumed", "slow-rank")]
    assert [(each["event"], each["attempt"]) for each in told] == [
        ("started", 1),
        ("restarted", 2),
        ("finished", 2),
    ]
    assert (told[1]["cause"], told[1]["ranks"], told[1]["hosts"]) == ("user-exception", [1], ["node1"])
    assert any("`load_batch`" in each["text"] for each in events(tmp_path) if each["event"] == "stalled")
    last_released = json.loads((LATEST / "on-event.jsonl").read_text().splitlines()[-1])
    assert_has_keys(told[-1], last_released)
    assert "$(touch injected)" in told[1]["text"]
    assert not (tmp_path / "injected").exists()
    assert {each["run"] for each in told} == {status["run"]["id"]}
    assert metrics_state(tmp_path) == "finished"
    assert samples(tmp_path, "rankup_restarts_total")[0].value == 1

    history = start(*RANKUP, "history", "--json")
    assert history.wait() == 0
    past = json.loads(history.stdout)
    assert [(each["attempts"], len(each["directories"])) for each in past["runs"]] == [(2, 2)]
    assert [each["host"] for each in past["hosts"] if each["causes"].get("user-exception") == 1] == ["node1"]
