import argparse
import shutil
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests.gpu.incidents import rdma, reported
from tests.gpu.incidents.stage import Stage
from tests.gpu.simulator import software
from tests.support.hosts import why_no_namespaces

OUTPUT = software.CHECKOUT / "build/incidents"
INCIDENTS = (*reported.INCIDENTS, *rdma.INCIDENTS)
WIDTHS = (2, 33, 31, 33, 7)


def print_row(*cells):
    columns = [textwrap.wrap(str(cell), width) for cell, width in zip(cells, WIDTHS, strict=True)]
    for line in range(max(map(len, columns))):
        texts = (column[line] if line < len(column) else "" for column in columns)
        print("  ".join(text.ljust(width) for text, width in zip(texts, WIDTHS, strict=True)).rstrip())
    print(flush=True)


def play(number, torch_release):
    """The incident's row, and why it did not hold, if so."""
    incident, directory = INCIDENTS[number - 1], OUTPUT / str(number)
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    with Stage(directory, torch_release) as stage:
        try:
            symptom, repair = incident(stage)
        except AssertionError as error:
            return (number, incident.__doc__, "FAILED", "", ""), error
    return (number, incident.__doc__, symptom, repair, f"{stage.seconds:.0f}"), None


def main():
    if problem := why_no_namespaces() or software.why_not_set_up():
        sys.exit(problem)
    releases, every = software.torch_releases(), range(1, len(INCIDENTS) + 1)
    parser = argparse.ArgumentParser(prog="make incidents")
    parser.add_argument("--only", type=int, nargs="+", choices=every, default=every)
    parser.add_argument("--torch", choices=releases, default=releases[-1])
    args = parser.parse_args()
    print(f"Simulated GPUs, real NCCL, torch {args.torch}. All output is kept in {OUTPUT}.\n")
    print_row("", "Incident", "Symptom without rankup", "With rankup", "Seconds")
    held, started = 0, time.monotonic()
    # An incident mostly waits, for a hang to show or for a timeout.
    with ThreadPoolExecutor(2) as players:
        for row, error in players.map(partial(play, torch_release=args.torch), args.only):
            print_row(*row)
            if error:
                print(error, file=sys.stderr)
            else:
                held += 1
    print(f"{held} of {len(args.only)} incidents hold, after {time.monotonic() - started:.0f} s.")
    sys.exit(0 if held == len(args.only) else 1)


main()
