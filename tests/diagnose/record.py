"""`python -m tests.diagnose.record [NAME...]` makes the files in recorded/ again.

Each is named after its backend and release of torch, which `make simulator TORCH_RELEASES=...` must have
set up.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.gpu.simulator import Machine, SimulatedNode
from tests.support.hosts import Network

HERE = Path(__file__).parent
LATE = ["first_collective", "ddp_set_up", "ddp", "in_a_batch", "after_a_batch", "first_send"]
LATE += ["cpu_ahead", "several_groups"]
STRAYING = ["extra_barrier", "opposite_order", "both_receive"]
# Gloo refuses these, or fails at once.
NCCL_ONLY = ["uneven_gather", "unequal_gather", "unequal_scatter", "unequal_coalesced"]
NCCL_ONLY += ["gpu_stops", "gpu_stops_before"]
RECORDINGS = {
    **{f"nccl-{release}": (LATE + STRAYING + NCCL_ONLY, []) for release in ("2.14.1", "2.15.0", "2.16.0")},
    **{f"gloo-{release}": (LATE + STRAYING, []) for release in ("2.14.1", "2.16.0")},
    "nccl-2.14.1-blocking": (
        ["after_a_batch", "cpu_ahead", "unequal_gather"],
        ["TORCH_NCCL_BLOCKING_WAIT=1"],
    ),
    "nccl-2.14.1-timing": (["gpu_stops_before"], ["TORCH_NCCL_ENABLE_TIMING=1"]),
}


def record(name):
    backend, release, *_ = name.split("-")
    scenarios, settings = RECORDINGS[name]
    with tempfile.TemporaryDirectory() as directory:
        network = Network(1, Path(directory))
        try:
            node = SimulatedNode(network.hosts[0], Machine(3), Path(directory, "gpus"), release)
            job = [HERE.parent / "gpu/jobs/record_hangs.py", backend, HERE / f"recorded/{name}.json.gz"]
            subprocess.run(node.command(*settings, node.python, *job, *scenarios, cwd=directory), check=True)
        finally:
            network.close()


if __name__ == "__main__":
    for each in sys.argv[1:] or RECORDINGS:
        record(each)
