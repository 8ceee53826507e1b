from collections.abc import Iterator

from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause
from rankup.report import Remedy


def _advise(facts: Facts) -> Iterator[Remedy]:
    if facts.variant == "busy":
        yield fix(
            "End the process that holds the GPU, or leave exclusive mode.",
            command="sudo nvidia-smi -c DEFAULT",
        )
    else:
        request = {
            "docker": " Start the container with --gpus all.",
            "kubernetes": " Request them with the limit nvidia.com/gpu.",
            "slurm": " Request them with --gpus-per-node; --gpus-per-task shows each task only GPU 0.",
        }.get(facts.platform, "")
        yield fix(f"Make a GPU visible for every rank, and pick it by LOCAL_RANK, not by RANK.{request}")
    yield workaround(
        "Start only as many ranks as there are free GPUs.",
        command=f"torchrun --nproc-per-node {facts.gpus or 'gpu'} ...",
        cost="fewer GPUs",
    )
    yield confirm("Count the GPUs that a rank sees.", command="echo $CUDA_VISIBLE_DEVICES; nvidia-smi")


CAUSE = Cause(
    id="invalid-device",
    title="A rank has no GPU to use",
    about="A rank asked for a GPU that it cannot have: there are more ranks than visible GPUs, none is "
    "visible, or another process holds it in exclusive mode.",
    advise=_advise,
)
