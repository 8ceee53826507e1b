"""--on-event, --metrics-file and the termination message, and all that can go wrong with them."""

import json
import shlex
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import psutil
import pytest

from rankup.cli.main import main
from rankup.live import hook, metrics, termination
from rankup.live.notifications import Notifier
from rankup.live.status import RunIdentity
from rankup.report import Finding, Report
from tests.support.needs import need_program
from tests.support.processes import eventually
from tests.support.sampled_job import SampledJob

MANUAL = Path(__file__).parents[2] / "docs" / "live.md"
RUN = RunIdentity("3f2a9c0d11e4", 'tr"ain\n\udcff.py', "node0", 1)


def lines(path):
    return path.read_text().split("\n")[:-1] if path.exists() else []


@pytest.mark.parametrize(
    ("misdeed", "complaint"),
    [
        ("echo no such channel; exit 3", "has failed with status 3: no such channel"),
        ("no-such-program", "has failed with status 127"),
        ("yes", "was killed for printing more than 1 MiB"),
        ("sleep 1000 & echo $! >> pids; wait", "was killed after"),
        ("sleep 1000 > /dev/null 2>&1 & echo $! >> pids", "was killed after"),
    ],
)
def test_a_bad_hook_costs_one_note_and_hears_of_every_event(misdeed, complaint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    said = []
    runner = hook.EventHook(f"cat >> heard; {misdeed}", said.append, 1 if "sleep" in misdeed else 100)
    for number in range(2):
        runner.send("stalled", b"%d\n" % number)
    eventually(lambda: lines(tmp_path / "heard") == ["0", "1"])
    runner.close()
    assert len(said) == 1
    assert complaint in said[0]
    for pid in map(int, lines(tmp_path / "pids")):
        eventually(lambda pid=pid: not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie")


def test_the_last_event_overtakes_a_backlog(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hook, "_BACKLOG_TIME", 0.1)
    said = []
    runner = hook.EventHook(
        "read -r line; [ $line = last ] || sleep 1000; echo $line > heard", said.append, 100
    )
    for _ in range(500):
        runner.send("stalled", b"early\n")
    runner.send("failed", b"last\n")
    runner.close()
    assert lines(tmp_path / "heard") == ["last"]
    assert len(said) == 1


def test_a_hook_need_not_read_a_long_event():
    said = []
    runner = hook.EventHook("true", said.append)
    runner.send("failed", b"x" * (1 << 20))
    runner.close()
    assert said == []


def test_the_manuals_webhook_gets_a_failure(runs):
    need_program("curl")
    posted = []

    class Chat(BaseHTTPRequestHandler):
        def do_POST(self):
            posted.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    example = next(line for line in lines(MANUAL) if "--on-event 'curl" in line)
    command = shlex.split(example.rstrip("\\"))[3]
    with HTTPServer(("127.0.0.1", 0), Chat) as chat:
        threading.Thread(target=chat.serve_forever, args=(0.01,), daemon=True).start()
        env = {"WEBHOOK": f"http://127.0.0.1:{chat.server_port}", "no_proxy": "*"}
        assert runs.node("--no-check", "--on-event", command, "--", "sh", "-c", "exit 7", env=env).wait() == 7
        chat.shutdown()
    assert [(each["event"], each["exit_status"]) for each in posted] == [("started", None), ("failed", 7)]
    assert "has failed after" in posted[1]["text"]


def test_the_next_node_tells_of_the_loss_of_node_0(make_hosts, runs, tmp_path):
    job = ("--", "sh", "-c", "echo >> begun; until [ -e end ]; do sleep 0.05; done; exit 1")
    nodes = runs.on_hosts(make_hosts(3), "--no-check", "--on-event=cat >> events", *job)
    eventually(lambda: lines(tmp_path / "events") and len(lines(tmp_path / "begun")) == 3)
    nodes[0].close()
    (tmp_path / "end").touch()
    assert all(each.wait() for each in nodes[1:])
    told = [(each["event"], each["host"]) for each in map(json.loads, lines(tmp_path / "events"))]
    assert told == [("started", "node0"), ("failed", "node1")]


def test_a_slow_rank_is_an_event_and_a_metric_that_promtool_accepts(tmp_path):
    need_program("promtool")
    told, said = [], []
    job = SampledJob(lambda rank, now: 0.13 if rank == 2 else 0.1)
    job.observers.append(Notifier(told.append))
    job.run(30)
    (event,) = (json.loads(hook.encode(each, RUN)) for each in told)
    assert (event["event"], event["ranks"], event["hosts"]) == ("slow-rank", [2], ["node2"])

    file = metrics.MetricsFile(tmp_path / "job.prom", said.append)
    file.update(metrics.measure(RUN, job.state, job.now))
    file.close()
    text = eventually(lambda: lines(tmp_path / "job.prom") and (tmp_path / "job.prom").read_text())
    checked = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True, text=True)
    assert (checked.returncode, checked.stderr, said) == (0, "", [])
    assert 'rankup_rank_slow_cost_ratio{host="node2",rank="2",run="3f2a9c0d11e4"} 0.2' in text
    assert text.count("rankup_rank_waiting_ratio{") == 3
    names = [line.split()[2] for line in text.splitlines() if line.startswith("# TYPE")]
    assert [name for name in names if f"`{name}`" not in MANUAL.read_text()] == []


def test_a_metrics_directory_that_goes_away_costs_one_note(tmp_path):
    said, path = [], tmp_path / "textfiles" / "job.prom"
    file = metrics.MetricsFile(path, said.append)
    eventually(lambda: file.update(metrics.measure(RUN, None, 0)) or said)
    path.parent.mkdir()
    eventually(lambda: file.update(metrics.measure(RUN, None, 0)) or path.exists())
    file.close()
    assert len(said) == 1


@pytest.mark.parametrize(
    ("name", "complaint"),
    [("missing/job.prom", "No such file"), (".", "no regular file"), ("train.py", "holds no metrics")],
)
def test_a_metrics_file_that_cannot_be_is_refused(name, complaint, tmp_path, capsys):
    (tmp_path / "train.py").write_text("import torch\n")
    with pytest.raises(SystemExit, match="2"):
        main(["run", f"--metrics-file={tmp_path / name}", "--", "true"])
    assert complaint in capsys.readouterr().err
    assert (tmp_path / "train.py").read_text() == "import torch\n"


def test_in_a_pod_the_root_cause_is_the_termination_message(make_hosts, runs, tmp_path):
    (pod,) = make_hosts(1)
    # The pod gets a /dev of its own, where the kubelet would mount the file.
    (tmp_path / "dev").mkdir()
    pod.sh(
        f"cd {tmp_path}/dev; touch null urandom termination-log;"
        "mount --bind /dev/null null; mount --bind /dev/urandom urandom; mount --rbind . /dev"
    )
    program = "import os; raise ValueError('bad sample ' + os.environ['HUB_TOKEN'])"
    node = runs.node(
        "--no-check", "--", sys.executable, "-c", program, host=pod, env={"HUB_TOKEN": "hf_12345"}
    )
    finding = runs.report(node)["findings"][0]
    message = (tmp_path / "dev" / "termination-log").read_text()
    assert message.startswith(f"rankup: {finding['cause']} ({finding['confidence']})\n{finding['summary']}")
    assert "hf_12345" not in message


def test_a_long_termination_message_keeps_its_beginning():
    message = termination.message(
        Report("run", "failed", (Finding("user-exception", "certain", "é" * 9000),))
    )
    assert len(message) <= 4096
    assert message.decode().startswith("rankup: user-exception (certain)\néé")
