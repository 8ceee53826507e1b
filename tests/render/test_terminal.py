import io
import re
import subprocess
import sys

import pytest

from rankup.phrases import inert
from rankup.render.files import write_report
from rankup.render.terminal import SUMMARY_LINES, format_report, print_report
from rankup.render.wording import shell_lines
from rankup.report import Check, Evidence, Finding, Remedy, Report, Stack
from tests.render.samples import CONTROLS, TRACEBACK, broken_job, has_control_characters, sweep, with_text

PRINT = """
import json, sys
from rankup.render.terminal import print_report
from rankup.report import Report
print_report(Report.from_dict(json.load(open("report.json"))), sys.stdout)
"""


def test_the_summary_of_a_run():
    assert format_report(broken_job()) == (
        """\
rankup: failed: peer-unreachable (certain; rank 1 on gpu-001)
  Nothing can connect to gpu-001 on the ports that NCCL picks, so `all_reduce` never starts.

    Traceback (most recent call last):
      File "/home/someone/project/train.py", line 41, in <module>
        loss.backward()
    RuntimeError: NCCL error: unhandled system error

    job.log:61: gpu-000:71:90 [0] misc/socket.cc:480 NCCL WARN Connect to 10.3.0.9<40123> failed

  Workaround (verified): Use the other network.
      export NCCL_SOCKET_IFNAME==eth1
    Cost: half the bandwidth.
  Fix: Open the ports between the hosts.
      sysctl net.ipv4.ip_local_port_range

  Warning: shm-exhausted: /dev/shm has only 64 MiB.

  To do without the weak nodes, give Slurm: --exclude=gpu-001

  Logs and report: /home/someone/.local/state/rankup/runs/20260101
"""
    )


@pytest.mark.parametrize("width", [None, 40, 80, 200])
@pytest.mark.parametrize("words", [3, 30, 300])
def test_a_summary_fits_however_much_was_found(width, words):
    prose = "word " * words
    remedy = Remedy(prose, {f"NCCL_{n}": "1" for n in range(9)}, command="true\n" * (words // 3), cost=prose)
    finding = Finding(
        "rank-stalled",
        "likely",
        f"{prose}\n" * 4,
        ranks=tuple(range(1, 1024, 2)),
        hosts=tuple(f"node{n}" for n in range(128)),
        evidence=tuple(Evidence("job.log", n, f"line {n} {prose}") for n in range(1, 50)),
        remedies=(remedy,) * 6,
        traceback=TRACEBACK,
    )
    stacks = tuple(Stack((n,), tuple(f"f.py:{depth}" for depth in range(40))) for n in range(1024))
    report = Report(
        "run", "failed", (finding,) * 9, (finding,) * 9, facts={"run folder": "/runs/1"}, stacks=stacks
    )
    text = format_report(report, width=width)
    assert len(text.splitlines()) - len(TRACEBACK.splitlines()) <= SUMMARY_LINES
    assert all(line in text for line in TRACEBACK.splitlines())
    assert "job.log:1: line 1" in text
    assert all(f"NCCL_{n}=1" in text for n in range(9))
    assert text.endswith("/runs/1\n")


def frames(directory, names):
    return "".join(f'  File "{directory}/{name}.py", line 7, in f\n    {name}()\n    ^^^\n' for name in names)


@pytest.mark.parametrize("command", ["run", "explain"])
def test_a_long_traceback_leaves_the_cause_and_the_fix_on_one_screen(command):
    library = frames("/venv/lib/python3.11/site-packages/torch", [f"hook{n}" for n in range(30)])
    traceback = (
        f"Traceback (most recent call last):\n{frames('/work', ['train', 'loop'])}{library}"
        f"{frames('/work', ['model'])}{library}RuntimeError: shapes differ\n" + "more\n" * 50 + "the end"
    )
    remedy = Remedy("Fix it.", kind="fix")
    finding = Finding("user-exception", "certain", "It raised.", remedies=(remedy,), traceback=traceback)
    lines = [line.strip() for line in format_report(Report(command, "failed", (finding,))).splitlines()]
    assert len(lines) <= 24
    assert [line for line in lines if line.endswith(("()", "frames"))] == [
        *("train()", "loop()", "... 30 frames", "model()", "... 29 frames", "hook29()")
    ]
    assert {"RuntimeError: shapes differ", "the end", "Fix: Fix it."} <= set(lines)


def test_the_rank_at_fault_is_shown_among_many_stacks():
    stacks = (*(Stack((n, n + 100), (f"other.py:{n}",)) for n in range(2, 50)), Stack((1,), ("data.py:18",)))
    stalled = Finding("rank-stalled", "certain", "", ranks=(1,))
    text = format_report(Report("run", "failed", (stalled,), stacks=stacks))
    assert re.search(r"rank 1 +data.py:18", text)
    assert "and 90 ranks in 45 other places" in text


@pytest.mark.parametrize(
    ("command", "confidence", "shown"),
    [("run", "certain", False), ("run", "likely", True), ("explain", "certain", True)],
)
def test_a_run_does_not_ask_to_confirm_what_it_proved(command, confidence, shown):
    remedies = (Remedy("Fix it.", kind="fix"), Remedy("Look.", kind="confirm"))
    report = Report(command, "failed", (Finding("rank-stalled", confidence, "", remedies=remedies),))
    assert ("To confirm: Look." in format_report(report)) == shown


def test_a_long_path_keeps_the_directories_that_tell_logs_apart():
    evidence = Evidence("/mnt/shared/experiments/2026/torchelastic_x1/attempt_0/3/stderr.log", 7, "boom")
    report = Report("explain", "failed", (Finding("unknown", "possible", "", evidence=(evidence,)),))
    assert "    .../attempt_0/3/stderr.log:7: boom" in format_report(report)


def test_export_lines_give_a_shell_exactly_the_values(tmp_path):
    env = {"A": "^docker0,lo", "B": "it's $(touch x) `touch y`; *", "C": "", "D": "<interface>"}
    script = "\n".join([*shell_lines(Remedy("", env)), 'printf "%s\\n" "$A" "$B" "$C" "$D"'])
    shell = subprocess.run(["sh", "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert shell.stdout.splitlines() == list(env.values())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("verified", "applied", "state"),
    [
        (False, False, "not verified"),
        (True, False, "verified"),
        (False, True, "applied, not verified"),
        (True, True, "verified and applied"),
    ],
)
def test_a_remedy_says_whether_it_was_proven(verified, applied, state):
    finding = Finding("p2p-hang", "certain", "", remedies=(Remedy("Do it.", {"A": "1"}, verified, applied),))
    assert f"Workaround ({state}): Do it." in format_report(Report("run", "repaired", (finding,)))


def test_check_shows_checks_failed_routes_exports_and_bandwidth():
    text = format_report(broken_job(128, 8, "check"))
    assert text.startswith(
        """\
  ok           descriptors  the limit is 65536
  warning      /dev/shm     gpu-000: 64 MiB free
  failed       network      one host accepts no connection
  not checked  RDMA         no device

  Route failed: gpu-000, gpu-001, gpu-002 and 124 more -> gpu-064: timed out

  Bus bandwidth: 0.898 GB/s at 128 MiB (all_reduce on gloo)
"""
    )
    assert "export NCCL_SOCKET_IFNAME==eth1" in text


def test_a_bandwidth_is_said_once():
    checks = (Check("all-reduce", "ok", "correct at 0.898 GB/s"),)
    text = format_report(Report("check", "ok", checks=checks, measurements=sweep()))
    assert (text.count("0.898 GB/s"), text.count("3.6 GB/s")) == (1, 1)


def test_a_passing_check_is_brief_and_admits_what_it_skipped():
    checks = tuple(Check("/dev/shm", "ok", f"{n} GiB free", (f"node{n}",)) for n in range(128))
    text = format_report(Report("check", "ok", checks=(*checks, Check("GPUs", "not checked", "no driver"))))
    assert len(text.splitlines()) == 4
    assert "node0: 0 GiB free (and 127 more hosts)" in text
    assert text.endswith("rankup: ok: no check failed (1 not checked)\n")


def test_bench_puts_backends_side_by_side():
    points = sweep()
    assert format_report(Report("bench", "ok", measurements=(points[0], points[8], points[21]))) == (
        """\
# all_reduce                     ------------ gloo -----------   ----------- rankup ----------
#    size       count     type    time   algbw   busbw  #wrong    time   algbw   busbw  #wrong
#     (B)  (elements)             (us)  (GB/s)  (GB/s)            (us)  (GB/s)  (GB/s)
        8           2  float32   300.0    0.00    0.00       0       -       -       -       -
   524288      131072  float32   882.5    0.59    0.59       0   164.4    3.19    3.19       0
# Avg bus bandwidth: gloo 0.297 GB/s, rankup 3.19 GB/s
"""
    )


def test_only_explain_names_the_noise():
    assert "The plugin is optional. (2 times)" in format_report(broken_job(command="explain"))
    assert "plugin" not in format_report(broken_job(command="run"))


@pytest.mark.parametrize("command", ["run", "check", "explain", "bench"])
def test_no_field_can_control_the_terminal_or_forge_a_summary(command):
    text = format_report(with_text(broken_job(command=command), CONTROLS + "\nrankup: ok"))
    assert not has_control_characters(text)
    assert r"\x1b[2J" in text
    assert len(re.findall("(?m)^rankup: ", text)) == 1


def test_inert_leaves_ordinary_text_alone():
    assert inert("naïve → 学习 [bold] C:\\x") == "naïve → 学习 [bold] C:\\x"
    assert inert("a\tb\xa0c\nd\u202e") == r"a   b c\nd\u202e"


def test_an_ascii_stream_still_gets_the_summary():
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    print_report(with_text(broken_job(), "→"), stream)
    assert rb"peer-unreachable\u2192" in stream.buffer.getvalue()


@pytest.mark.parametrize(
    ("env", "coloured"),
    [({}, True), ({"NO_COLOR": ""}, True), ({"NO_COLOR": "1"}, False), ({"TERM": "dumb"}, False)],
)
def test_colour_on_a_terminal(tmp_path, on_terminal, env, coloured):
    write_report(broken_job(), tmp_path / "report.json")
    output = on_terminal(sys.executable, "-c", PRINT, **env).output()
    assert "peer-unreachable" in output
    assert ("\x1b" in output) == coloured


def test_prose_is_wrapped_on_a_terminal_and_plain_in_a_pipe(tmp_path, on_terminal, start):
    write_report(broken_job(), tmp_path / "report.json")
    assert "on the ports that\n  NCCL" in on_terminal(sys.executable, "-c", PRINT, columns=58).output()
    piped = start(sys.executable, "-c", PRINT, env={"COLUMNS": "58"})
    assert piped.wait() == 0
    assert piped.output == format_report(broken_job())


def test_printing_imports_nothing_heavy(start):
    script = "import sys, rankup.cli.reporting, rankup.render.progress; print(*sys.modules)"
    process = start(sys.executable, "-c", script)
    assert process.wait() == 0
    assert {"jinja2", "rich", "numpy", "torch", "rankup.render.redact"}.isdisjoint(process.stdout.split())
