from collections.abc import Iterator

from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause
from rankup.report import Remedy


def _advise(facts: Facts) -> Iterator[Remedy]:
    yield fix(
        "Call torch.cuda.set_device(int(os.environ['LOCAL_RANK'])) before the first collective, and start "
        "no more ranks on a node than it has visible GPUs."
    )
    yield workaround("To share one GPU on purpose, use the gloo backend.", cost="much slower than NCCL")
    yield confirm("Count the GPUs that a rank sees.", command="echo $CUDA_VISIBLE_DEVICES; nvidia-smi -L")


CAUSE = Cause(
    id="duplicate-gpu",
    title="Two ranks use the same GPU",
    about="NCCL needs one GPU for each rank. Ranks that never pick a device all land on GPU 0, as do MIG "
    "slices of one card. PyTorch reports it as 'invalid usage'.",
    advise=_advise,
)
