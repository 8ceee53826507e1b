from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause, Cure, Rule
from rankup.report import Remedy

_RULES = (
    Rule(
        "same-gpu",
        "Two ranks use the same GPU, and NCCL needs one for each.",
        phrases=(
            "Duplicate GPU detected",
            "Multiple Ranks are using the same GPU",
            "Tensors must be on distinct GPU devices",
            "both on CUDA device",
        ),
        blames=r"rank (\d+) and rank (\d+)",
    ),
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    if facts.shows("pynccl|init_communicator|vllm.(?:client|server)") and facts.launcher != "ray":
        yield fix("Give the engine and the trainer that sends it weights separate CUDA_VISIBLE_DEVICES.")
    if facts.launcher == "ray":
        yield fix(
            "Give each rank of a group a whole GPU from Ray: those that share one cannot be in one group. If "
            "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES is set, each must pick its own, with "
            "ray.get_gpu_ids()."
        )
    yield fix(
        "Call torch.cuda.set_device(int(os.environ['LOCAL_RANK'])) before the first collective, and start "
        "no more ranks on a node than it has visible GPUs."
    )
    if facts.platform == "slurm":
        yield fix("Let every task see the node's GPUs (--gpus-per-node), and pick one by SLURM_LOCALID.")
    yield workaround("To share one GPU on purpose, use the gloo backend.", cost="much slower than NCCL")
    yield confirm("Count the GPUs that a rank sees.", command=facts.gpu_tools.visible)


CAUSE = Cause(
    id=CauseId.DUPLICATE_GPU,
    title="Two ranks use the same GPU",
    about="NCCL needs one GPU for each rank. Ranks that never pick a device all land on GPU 0, as do MIG "
    "slices of one card. PyTorch reports it as 'invalid usage'.",
    advise=_advise,
    rules=_RULES,
    examples=(
        "gpu1:20:44 [0] init.cc:100 NCCL WARN Duplicate GPU detected : rank 1 and rank 0 both on CUDA device"
        " 3b000",
    ),
    explains=(CauseId.GPU_OOM,),
    cure=Cure.NONE,
)
