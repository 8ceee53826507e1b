"""Records the samples in recorded/slow.json.gz from real jobs. It needs root and `make simulator`.

python -m tests.diagnose.record_slow
"""

import dataclasses
import gzip
import json
import re
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.gpu.simulator import Machine, SimulatedNode, software
from tests.support.hosts import Network
from tests.support.paced_plan import Plan

RECORDING = Path(__file__).with_name("recorded") / "slow.json.gz"
ROUNDS = 6
PIPELINE = {"shape": "pipeline", "ranks": 4, "imbalance": 0.6, "step": 0.25}
JOBS = {
    "uneven stages, replicated": Plan(**PIPELINE, pipeline_groups=False),
    "uneven stages, nccl": Plan(**PIPELINE, backend="nccl", pipeline_groups=False),
    "rank 0 logs": Plan(backend="nccl", on_device=True, habit="rank 0 logs"),
    "slow stage, nccl": Plan(**PIPELINE, backend="nccl", slow_rank=3),
    "slow stage, rank 0 evaluates": Plan("pipeline", ranks=4, slow_rank=1, slowness=0.5, habit="evaluation"),
    "slow in a grid": Plan(shape="grid", ranks=4, slow_rank=2),
    "slow loader, nccl": Plan(backend="nccl", slow_rank=0, where="loader"),
    "garbage, own backend": Plan(backend="rankup", slow_rank=1, where="gc"),
    "slow kernels": Plan(backend="nccl", slow_rank=1, on_device=True, habit="reads the loss"),
}


def sample(thread, rank):
    """In a rank: what rankup's own thread does while it samples at the high rate."""
    from rankup.inprocess.progress import Progress

    progress, rounds = Progress(thread), []
    time.sleep(4)
    progress.profile(then_closely=True, read_recorders=True)
    for _ in range(ROUNDS):
        end = time.monotonic() + 4
        while time.monotonic() < end:
            time.sleep(progress.sampler.until_tick())
            progress.tick()
        rounds.append(progress.profile(then_closely=True, read_recorders=False))
    Path(f"rank{rank}.json").write_text(json.dumps(rounds))


def be_a_rank(plan):
    import paced_job

    train = paced_job.Trainer.train

    def train_and_sample(trainer):
        threading.Thread(target=sample, args=(threading.get_ident(), trainer.rank)).start()
        train(trainer)

    paced_job.Trainer.train = train_and_sample
    paced_job.run_rank(plan)


def record(plan):
    plan = dataclasses.replace(plan, seconds=4 * ROUNDS + 8)
    with tempfile.TemporaryDirectory() as scratch:
        network = Network(1, Path(scratch))
        try:
            host = network.hosts[0]
            if plan.backend == "nccl":
                host = SimulatedNode(
                    host, Machine(plan.ranks), Path(scratch, "gpus"), software.torch_releases()[-1]
                )
            settings = [
                "TORCH_FR_BUFFER_SIZE=2000",
                f"PYTHONPATH={software.CHECKOUT}:{software.CHECKOUT}/src:{software.CHECKOUT}/tests/support",
            ]
            torchrun = [host.python, "-m", "torch.distributed.run", f"--nproc-per-node={plan.ranks}"]
            words = ["env", *settings, *torchrun, __file__, json.dumps(dataclasses.asdict(plan))]
            subprocess.run(host.command(*words, cwd=scratch), check=True, timeout=300)
        finally:
            network.close()
        texts = [Path(scratch, f"rank{rank}.json").read_text() for rank in range(plan.ranks)]
    texts = [re.sub(r'"/[^"]*?(/lib/python3|/src/rankup/|/tests/)', r'"/env\1', text) for text in texts]
    return list(map(json.loads, texts))


def main():
    with ThreadPoolExecutor(4) as pool:
        recordings = dict(zip(JOBS, pool.map(record, JOBS.values()), strict=True))
    RECORDING.write_bytes(gzip.compress(json.dumps(recordings).encode(), mtime=0))


if __name__ == "__main__":
    be_a_rank(Plan(**json.loads(sys.argv[1]))) if sys.argv[1:] else main()
