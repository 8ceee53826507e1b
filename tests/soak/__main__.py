"""python -m tests.soak [SEED...]. Needs root."""

import argparse
import logging
import math
import shutil
import sys
import tempfile
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from tests.soak.plan import draw
from tests.soak.play import play
from tests.soak.verdict import is_doomed, judge, must_recover
from tests.support.hosts import why_no_namespaces


def soak(plan, directory, always_compare):
    """The harm that rankup did, and what to count."""
    journal = play(plan, directory / "rankup", under_rankup=True)
    verdict = judge(plan, journal)
    tool = "rankup --recover" if plan.recover else "rankup"
    counts = Counter({("rankup", what): number for what, number in verdict.counts.items()})
    counts.update({(tool, "jobs"): 1, (tool, "jobs that finished"): int(verdict.finished)})
    if must_recover(plan, journal) and not verdict.finished:
        verdict.harm.append("it does not recover")
    if always_compare or not (verdict.finished or is_doomed(plan, journal)):
        baseline = judge(plan, play(plan, directory / "torchrun", under_rankup=False))
        cut_short = sum(each.endswith("is cut short") for each in baseline.harm)
        counts["torchrun", "jobs"] += 1
        counts["torchrun", "jobs that finished"] += baseline.finished
        counts["torchrun", "saves that it cut short"] += cut_short
        if baseline.finished and not verdict.finished:
            verdict.harm.append("it finishes only under torchrun")
    if not verdict.harm:
        shutil.rmtree(directory)
    return verdict, counts


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak")
    parser.add_argument("seeds", nargs="*", type=int, default=range(200), help="the jobs to run (0 to 199)")
    parser.add_argument("--at-once", type=int, default=8, metavar="N", help="how many run together (8)")
    parser.add_argument(
        "--compare-every",
        type=int,
        default=10,
        metavar="N",
        help="run every Nth job under torchrun too (10), beside those that might finish only there",
    )
    parser.add_argument("--minutes", type=float, default=math.inf, help="start no job after this long")
    args = parser.parse_args()
    if why_no_namespaces():
        sys.exit(why_no_namespaces())
    # torch has much to say of a torn checkpoint.
    warnings.filterwarnings("ignore", module="torch")
    logging.disable()
    directory, began = Path(tempfile.mkdtemp(prefix="rankup-soak-")), time.monotonic()
    totals, harmed = Counter(), []
    with ThreadPoolExecutor(args.at_once) as pool:
        jobs = {
            pool.submit(soak, draw(seed), directory / str(seed), seed % args.compare_every == 0): seed
            for seed in args.seeds
        }
        for job in as_completed(jobs):
            if time.monotonic() - began > 60 * args.minutes:
                for each in jobs:
                    each.cancel()
            if job.cancelled():
                continue
            (verdict, counts), seed = job.result(), jobs[job]
            totals.update(counts)
            print(f"{seed}: {draw(seed)}: {'finished' if verdict.finished else 'stopped'}", flush=True)
            for harm in verdict.harm:
                print(f"    HARM: {harm} ({directory / str(seed)})", flush=True)
            if verdict.harm:
                harmed.append(seed)
    played = sum(not job.cancelled() for job in jobs)
    for (tool, what), number in sorted(totals.items()):
        print(f"{number:6}  {tool}: {what}")
    print(f"{len(harmed)} of {played} jobs were harmed, in {time.monotonic() - began:.0f} s", *sorted(harmed))
    return bool(harmed)


if __name__ == "__main__":
    sys.exit(main())
