"""No secret leaves in what rankup tells of a job, and masking changes nothing but text."""

import html
import json
import shlex
import sys
import textwrap
from pathlib import Path
from urllib.parse import quote, quote_plus

import pytest

from rankup.agent import secrets
from rankup.job.collectives import Collective
from rankup.job.events import Snapshots
from rankup.job.snapshots import RankSnapshot
from rankup.job.stacks import Frame
from rankup.report import Finding, Report
from tests.support.processes import RANKUP


@pytest.fixture(autouse=True)
def nothing_learned(monkeypatch):
    monkeypatch.setattr(secrets, "_learned", {})


QUOTINGS = {
    "plain": str,
    "repr": repr,
    "ascii": ascii,
    "bytes": lambda text: repr(text.encode()),
    "json": json.dumps,
    "shell": shlex.quote,
    "url": lambda text: quote(text, safe=""),
    "form": quote_plus,
    "html": html.escape,
    "repr in repr": lambda text: repr(repr(text)),
    "json in repr": lambda text: repr(json.dumps(text)),
    "shell in repr": lambda text: repr(shlex.quote(text)),
    "url in url": lambda text: quote(quote(text)),
}


@pytest.mark.parametrize(
    "value", ["CANARY\\back'slash", 'a "CANARY" <&>\\\\', "CANARY\né€😀\t%41", "'CANARY/+=="]
)
def test_however_it_is_quoted(value):
    secrets.learn([("DB_PASSWORD", value)])
    for name, quoted in QUOTINGS.items():
        masked = secrets.scrub(f"bad login {quoted(value)} for me")
        assert "CANARY" not in masked, name
        assert "<DB_PASSWORD>" in masked, name


@pytest.mark.parametrize(
    ("variables", "argv"),
    [
        ({}, ["--api-key", "CANARY-1"]),
        ({}, ["--hub_token=CANARY-1"]),
        ({}, ["+logger.wandb.api_key=CANARY-1"]),
        ({}, ["sh", "-c", "export HF_TOKEN='CANARY-1'; python train.py"]),
        ({}, ["sh", "-c", "python train.py --password CANARY-1"]),
        ({}, ["--data", "s3://me:CANARY-1@bucket/x"]),
        ({"DATABASE_URL": "postgres://me:CANARY%2D1@db/x"}, []),
        ({"DATA": "https://store/x?sv=1&sig=CANARY-1"}, []),
        ({"SMTP_PASS": "CANARY-1"}, []),
    ],
)
def test_wherever_it_came_from(variables, argv):
    secrets.learn(variables.items(), argv)
    assert "CANARY" not in secrets.scrub("cannot log in with CANARY-1")


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("at redis://:p@ss@db:6379/0.", "at redis://:<password>@db:6379/0."),
        ("'https://0123456789abcdefgh@git/x'", "'https://<password>@git/x'"),
        ("GET /x?a=1&X-Amz-Signature=abc&b=2", "GET /x?a=1&X-Amz-Signature=<secret>&b=2"),
        ("{'Authorization': 'Bearer eyJhbGciOi.abc1'}", "{'Authorization': 'Bearer <secret>'}"),
    ],
)
def test_one_that_shows_by_its_form(text, masked):
    assert secrets.scrub(text) == masked
    assert secrets.scrub(masked) == masked


def test_what_is_no_secret_stays():
    argv = [
        "--pad-token",
        "<|endoftext|>",
        "--max-tokens",
        "100000",
        "--text-key",
        "content",
        "--auth",
        "--resume",
    ]
    secrets.learn([("PWD", "/data/run"), ("HF_TOKEN_PATH", "/data/token"), ("MONKEY", "banana")], argv)
    text = f"{argv} /data/run /data/token banana tcp://node0:29500/a@b ssh://git@host Bearer authentication"
    assert secrets.scrub(text) == text


def test_a_secret_that_is_a_word_of_a_message_changes_only_its_text():
    words = (
        "checkpoint",
        "running",
        "certain",
        "rankup",
        "node-0",
        "all_reduce",
        "completed",
        "user-exception",
    )
    secrets.learn((f"S3_KEY_{number}", word) for number, word in enumerate(words))
    frame = Frame("/torch/distributed/checkpoint/api.py", 1, "checkpoint")
    call = Collective("0", 1, "all_reduce", hidden_in="checkpoint")
    event = Snapshots(1, (RankSnapshot(0, "node-0", frames=(frame,), collectives=(call,)),))
    assert secrets.scrubbed(event) == event

    def report(summary):
        place = '  File "/checkpoint/api.py", line 1, in checkpoint\n'
        finding = Finding("user-exception", "certain", summary, hosts=("node-0",), traceback=place + summary)
        return Report("run", "failed", (finding,), facts={"run folder": "/state/rankup", "why": summary})

    assert secrets.scrubbed(report("no checkpoint")) == report("no <S3_KEY_0>")


def test_none_reaches_a_report_a_hook_the_metrics_or_the_history(start, runs, tmp_path):
    script = """
        import os, subprocess, sys
        os.environ["LATE_API_KEY"] = "CANARY-dotenv"
        names = ("DB_PASSWORD", "DATABASE_URL", "LATE_API_KEY", "WRAPPED_TOKEN")
        subprocess.run(["false", sys.argv[2], *map(os.environ.get, names)], check=True)
        """
    (tmp_path / "job.py").write_text(textwrap.dedent(script))
    variables = "PMI_RANK=0 PMI_SIZE=1 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=1 WRAPPED_TOKEN=CANARY-wrapper"
    (tmp_path / "job.sh").write_text(f'{variables} {sys.executable} job.py "$@"')
    outlets = ["--on-event=cat >> hook.json", "--metrics-file=m.prom", "--report=r.md", "--report=r.html"]
    env = {"DB_PASSWORD": "CANARY\\back'slash", "DATABASE_URL": "postgres://u:CANARY-url@db/x"}
    node = runs.node("--no-check", *outlets, "--", "sh", "job.sh", "--api-key", "CANARY-argv", env=env)
    report = runs.report(node)
    directory = Path(report["facts"]["run folder"])
    history = start(*RANKUP, "history", "--json", f"--run-dir={directory.parent}")
    assert history.wait() == 0
    files = [tmp_path / name for name in ("hook.json", "m.prom", "r.md", "r.html")]
    files += [directory / name for name in ("report.json", "events.jsonl", "rankup.log")]
    told = [path.read_text() for path in files]
    assert "CANARY" not in "".join([*told, history.output])
    assert "<LATE_API_KEY>" in json.dumps(report)
