"""Runs the real preflight on the machine in $SIMULATED_MACHINE, and prints its result as JSON.

Usage: node.py MODE [torchrun's flags] [--backend NAME] [--min-busbw N], where MODE is check, run or no-fix.
"""

import argparse
import functools
import json
import os
import sys
from pathlib import Path

from rankup import records
from rankup.control.rendezvous import assemble
from rankup.host import health, survey
from rankup.launchers import flags
from rankup.preflight import preflight
from rankup.preflight.session import check_spec
from rankup.probe.runner import ProbeRunner

survey.take = functools.partial(survey.take, root=Path(os.environ["SIMULATED_MACHINE"]))
health.HealthReading = functools.partial(health.HealthReading, root=Path(os.environ["SIMULATED_MACHINE"]))
ProbeRunner.program = Path(__file__).with_name("gpu_probe.py")

parser = argparse.ArgumentParser()
parser.add_argument("mode")
parser.add_argument("--backend")
parser.add_argument("--min-busbw", type=float)
parser.add_argument("--no-torch", action="store_true")
flags.add_spec_options(parser)
args = parser.parse_args()
spec, say = flags.read_spec(args), functools.partial(print, file=sys.stderr)
common = {"backend": args.backend, "min_busbw": args.min_busbw, "probe_torch": not args.no_torch, "say": say}
if args.mode == "check":
    result = {"report": check_spec(spec, **common)}
else:
    with assemble(spec, say) as cluster:
        result = preflight(cluster, fix=args.mode == "run", use_cache=True, **common)
print(json.dumps(records.encode(result)))
