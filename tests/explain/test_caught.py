"""An exception that Python or a library reports, and may go on from, in each form that they print it."""

import json
import subprocess
import sys
import textwrap

import pytest

from tests.explain.samples import OOM, explained, raised

PROGRAM = """
import asyncio, concurrent.futures, logging, threading, traceback

def steps(first):
    for step in range(first, first + 5):
        print(f"step {{step}} loss 2.{{step}}")

def plain():
    raise ValueError("bad sample")

def chained():
    try:
        dict()["a"]
    except KeyError:
        plain()

class Faulty:
    def __init__(self, fail):
        self.fail = fail
    def __del__(self):
        self.fail()

def main(fail):
    steps(0)
{body}
    steps(5)

if __name__ == "__main__":
    main({fail})
"""
WAYS = {
    "in a thread": "(thread := threading.Thread(target=fail)).start()\nthread.join()",
    "in a destructor": "Faulty(fail)",
    "in a task": "async def task(): fail()\n"
    "async def loop(): asyncio.create_task(task()); await asyncio.sleep(0.01)\nasyncio.run(loop())",
    "logged": "try: fail()\nexcept ValueError: logging.exception('no reward')",
    "logged with its callers": "try: fail()\nexcept ValueError:\n logging.exception('no', stack_info=True)",
    "from a pool": "try: concurrent.futures.ProcessPoolExecutor(1).submit(fail).result()\n"
    "except ValueError: traceback.print_exc()",
}
LATER_STEPS = "".join(f"step {step} loss 2.{step}\n" for step in range(5, 10))
# As Loguru 0.7 and Ray 2.61 print them.
LOGURU = """\
2025-03-01 10:00:00.000 | ERROR    | __main__:main:55 - no reward
Traceback (most recent call last):

  File "/work/train.py", line 61, in <module>
    main()
    └ <function main at 0x7f3635836ca0>

> File "/work/train.py", line 48, in main
    reward()
    └ <function reward at 0x7f3636382200>

ValueError: bad sample
"""
TASK = """\
ray::reward() (pid=4907, ip=10.4.0.1)
  File "/work/train.py", line 4, in reward
    raise ValueError("bad sample")
ValueError: bad sample
"""
FROM_RAY = f"""\
Traceback (most recent call last):
  File "/work/train.py", line 42, in main
    ray.get(reward.remote())
ray.exceptions.RayTaskError(ValueError): {TASK}"""
UNREAD = f"ERROR worker.py:439 -- Unhandled error (suppress with 'RAY_IGNORE_UNHANDLED_ERRORS=1'): {TASK}"


def output_of(tmp_path, body, fail):
    script = tmp_path / "train.py"
    script.write_text(PROGRAM.format(body=textwrap.indent(body, "    "), fail=fail))
    command = [sys.executable, "-u", script]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout


@pytest.mark.parametrize("fail", ["plain", "chained"])
@pytest.mark.parametrize("way", WAYS)
def test_a_program_that_goes_on_has_not_failed(tmp_path, way, fail):
    output = output_of(tmp_path, WAYS[way], fail)
    assert "ValueError: bad sample" in output
    assert explained(output).status == "ok"


@pytest.mark.parametrize("way", WAYS)
def test_it_may_still_die_of_the_same_error_later(tmp_path, way):
    output = output_of(tmp_path, f"{WAYS[way]}\nsteps(5)\nfail()", "chained")
    assert explained(output).cause == "user-exception"


@pytest.mark.parametrize("report", [LOGURU, FROM_RAY, UNREAD])
def test_what_a_library_reports_is_a_failure_only_if_no_steps_follow(report):
    assert explained(report, LATER_STEPS).status == "ok"
    assert explained(LATER_STEPS, report).cause == "user-exception"


def test_steps_after_the_death_of_rays_driver_had_been_buffered():
    assert explained(FROM_RAY.replace("in main", "in <module>"), LATER_STEPS).cause == "user-exception"


def test_the_marks_of_a_quoted_paste_are_not_logurus():
    fatal = LOGURU.replace("> File", "  File") + LATER_STEPS
    for indent in (str, str.lstrip):
        quoted = "".join(f"> {indent(line)}\n" for line in fatal.splitlines())
        assert explained(quoted).cause == "user-exception"


@pytest.mark.parametrize(
    ("message", "traceback"),
    [("message", "exc_info"), ("message", "exc_text"), ("event", "exception"), ("msg", "error.stack_trace")],
)
def test_a_json_record_has_its_traceback_beside_its_message(message, traceback):
    record = json.dumps({message: "The step failed", traceback: raised(OOM).rstrip()}) + "\n"
    assert explained(LATER_STEPS, record).cause == "gpu-oom"
    assert explained(record, LATER_STEPS).status == "ok"


@pytest.mark.parametrize(("name", "field"), [("event", "error"), ("event", "why"), ("message", "error")])
def test_a_json_record_has_its_error_in_a_field_of_its_own(name, field):
    record = json.dumps({name: "step_failed", field: OOM}) + "\n"
    assert explained(LATER_STEPS, record).cause == "gpu-oom"


@pytest.mark.parametrize("error", ["ConnectionError: reset by the tracker", OOM, ""])
def test_an_error_in_a_json_record_that_steps_follow_was_survived(error):
    record = json.dumps({"message": "Trying again", "error": error}) + "\n"
    assert explained(record, LATER_STEPS).status == "ok"


@pytest.mark.parametrize("fields", [{"level": "INFO", "error": OOM}, {"exclude_errors": OOM}])
def test_a_json_record_that_only_mentions_an_error_is_no_failure(fields):
    assert explained(LATER_STEPS, json.dumps({"message": "Probed", **fields}) + "\n").status == "ok"


@pytest.mark.parametrize("width", [80, 100])
def test_the_source_and_variables_in_richs_box_are_no_evidence(width):
    rows = [
        "/work/train.py:41 in <module>",
        "",
        "❱ 41 │   step(batch)",
        '  42 │   if "CUDA out of memory" in str(error):',
        *(f"│ value_{n} = {n} │" for n in range(20)),
        "│ last = 'RuntimeError: CUDA error: an illegal memory access' │",
    ]
    box = [
        f"╭{' Traceback (most recent call last) ':─^{width - 2}}╮",
        *(f"│ {row:{width - 4}} │" for row in rows),
        f"╰{'─' * (width - 2)}╯",
    ]
    report = explained(LATER_STEPS, "\n".join(box), "\nKeyError: 'loss'\n")
    assert (report.cause, report.findings[0].confidence) == ("user-exception", "certain")
