from collections.abc import Iterator

from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause
from rankup.report import Remedy


def _advise(facts: Facts) -> Iterator[Remedy]:
    how = " (sbatch --exclude)" if facts.platform == "slurm" else ""
    yield workaround(f"Run without this GPU or node{how}, from the last checkpoint.", cost="fewer GPUs")
    yield fix(
        "Drain the node and reboot it. If the fault returns, have the GPU, its power and its links serviced."
    )
    yield confirm(
        "Read the driver's record, and test the GPU.",
        command="sudo dmesg -T | grep -i xid; nvidia-smi -q -d ECC,ROW_REMAPPER; dcgmi diag -r 3",
    )


CAUSE = Cause(
    id="gpu-fault",
    title="A GPU has a hardware fault",
    about="The GPU reported an uncorrectable memory error or an NVLink error, or dropped off the bus. The "
    "job's code is not at fault.",
    advise=_advise,
)
