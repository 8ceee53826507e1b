"""What paced_job.py does. It stands apart, so that a test need not import torch to describe a job."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path


@dataclass(frozen=True)
class Plan:
    # ddp, blocking, grid (tensor-parallel pairs, replicated) or pipeline.
    shape: str = "ddp"
    backend: str = "gloo"
    ranks: int = 2
    stages: int = 2
    # Whether a pipeline sends within groups of its own, and how much heavier its last stage is.
    pipeline_groups: bool = True
    imbalance: float = 0.0
    step: float = 0.1
    # Each piece of work varies by this share of its length, as a standard deviation.
    jitter: float = 0.0
    seed: int = 0
    # The job ends after this long, or once the file `stop` exists.
    seconds: float = 150.0
    # This rank's work takes `slowness` longer, from `onset` until `recovery`: in code, loader or gc.
    slow_rank: int = -1
    slowness: float = 0.3
    where: str = "code"
    onset: float = 0.0
    recovery: float = 1e9
    # What a healthy job does too: warm-up, checkpoint, evaluation, reads the loss, or rank 0 logs.
    habit: str = ""
    # A neighbour that hits ranks at random.
    noisy: bool = False
    # Whether the GPU does the work while the host runs ahead. It is then the GPU that is slow.
    on_device: bool = False

    def words(self):
        """The script and its argument."""
        return [str(Path(__file__).with_name("paced_job.py")), json.dumps(asdict(self))]
