from collections.abc import Iterator

from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause
from rankup.report import Remedy


def _advise(facts: Facts) -> Iterator[Remedy]:
    if facts.variant == "local-rank":
        yield fix(
            "Read os.environ['LOCAL_RANK'] in the script, or accept both --local-rank and --local_rank."
        )
        yield workaround("Start it with torchrun, which passes no such flag.", cost="none")
    elif facts.variant == "no-backend":
        yield fix("Install a CUDA build of PyTorch on Linux. Windows, macOS and CPU builds have no NCCL.")
        yield workaround("Pass 'gloo' to init_process_group.", cost="slower than NCCL on GPUs")
    elif facts.variant == "no-libuv":
        yield workaround("Use the older store server.", USE_LIBUV="0", cost="slower start on large jobs")
        yield fix("Install a PyTorch build that has libuv.")
    elif facts.variant == "no-group":
        yield fix("Call init_process_group once in every process, before the first distributed call.")
        yield workaround(
            "In a single process, guard such calls with dist.is_initialized(), and use BatchNorm in place "
            "of SyncBatchNorm.",
            cost="none",
        )
    else:
        yield fix(
            f"Start the script through a launcher, which sets {facts.variable or 'RANK and WORLD_SIZE'} and "
            "the rest, and check that its flags agree with the script and the scheduler.",
            command=f"torchrun --nproc-per-node {facts.gpus or '<gpus>'} <script>",
        )
        yield workaround(
            "To run one process without a launcher, set the variables yourself.",
            cost="one process only",
            RANK="0",
            LOCAL_RANK="0",
            WORLD_SIZE="1",
            MASTER_ADDR="127.0.0.1",
            MASTER_PORT="29500",
        )
    yield confirm(
        "See what each process is given.", command="env | grep -E '^(RANK|LOCAL_RANK|WORLD_SIZE|MASTER_)'"
    )


CAUSE = Cause(
    id="launch-config",
    title="The job was launched with missing or invalid settings",
    about="The script and its launcher do not fit: RANK, WORLD_SIZE or MASTER_ADDR is unset or invalid, the "
    "script rejects --local-rank, no process group was made, or this PyTorch lacks the backend.",
    advise=_advise,
)
