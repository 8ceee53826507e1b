import sys

WORK = """
import sys
from rankup.render.progress import progress
with progress("Scanning") as update:
    update(1, 4, "job\\x1b[2J.log " + "x" * 200)
    input()
    print("a note [bold]as written[/bold]", file=sys.stderr, flush=True)
    update(7, None, "a pipe")
    input()
    raise SystemExit("stopped")
"""


def test_progress_is_live_inert_and_erased(on_terminal):
    terminal = on_terminal(sys.executable, "-c", WORK, columns=70)
    terminal.wait_for("Scanning  [=====               ]  25%")
    terminal.type("\n")
    terminal.wait_for("a pipe")
    terminal.type("\n")
    output = terminal.output()
    assert r"job\x1b[2J.log" in output
    assert "x" * 30 not in output
    assert "\x1b[2Ka note [bold]as written[/bold]\n" in output
    assert output.endswith("\x1b[2Kstopped\n")


def test_progress_is_silent_when_piped(start):
    # Work that lasted would be shown by a timer's thread.
    script = WORK.replace("input()", "assert __import__('threading').active_count() == 1")
    process = start(sys.executable, "-c", script)
    process.wait()
    assert process.output == "a note [bold]as written[/bold]\nstopped\n"
