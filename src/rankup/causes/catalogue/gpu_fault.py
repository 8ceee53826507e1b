from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes import xids
from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause, Cure, Milestone, Rule, Weight
from rankup.report import Remedy

_RULES = (
    Rule(
        "memory-error",
        "A GPU reported an uncorrectable hardware error.",
        phrases=(
            "uncorrectable ECC error",
            "uncorrectable NVLink error",
            "ECC_UNCORRECTABLE",
            "NVLINK_UNCORRECTABLE",
            "ECCUncorrectable",
            "NvlinkUncorrectable",
            "Invalid access of peer GPU memory over nvlink",
            "GPU Hang",
            "GPU requires reset",
        ),
        pattern="error|fail|exception|reset|uncorrectable",
        unless=r"errors?\W+0\b",
    ),
    Rule(
        "gpu-lost",
        "A GPU has dropped off the bus.",
        phrases=(
            "fallen off the bus",
            "Unable to determine the device handle",
            "RmInitAdapter failed",
            "GPU_IS_LOST",
            "GPU is lost",
            "device lost from bus",
        ),
    ),
    Rule(
        "amdgpu-hung",
        "AMD's driver found that a GPU had stopped answering.",
        phrases=("MES failed to respond", "timeout, signaled seq", "GPU Recovery Failed"),
        weight=Weight.SYMPTOM,
        confidence="likely",
        survived_by=Milestone.PROGRESS,  # the driver resets it
    ),
    Rule(
        "xid",
        "The driver logged a fault (an Xid) after which the GPU needs a reset, or the host a reboot.",
        phrases=("Xid",),
        pattern=rf"{xids.RESET_OR_REBOOT}|\bSXid \(\S{{1,30}}\): \d+, Fatal",
    ),
    Rule(
        "other-xid",
        "The driver logged an Xid that may mean a hardware fault. Look its number up in NVIDIA's catalogue.",
        phrases=("Xid",),
        pattern=r"\bXid \(\S{1,30}\): \d|Xid catalog recommends resetting",
        unless=f"{xids.RESET_OR_REBOOT}|{xids.RESTART_THE_JOB}|{xids.NO_ACTION}|Non-?fatal",
        weight=Weight.HINT,
        confidence="possible",
        survived_by=Milestone.PROGRESS,
    ),
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    how = " (sbatch --exclude)" if facts.platform == "slurm" else ""
    remedies = [workaround(f"Run without this GPU or node{how}.", cost="fewer GPUs")]
    if facts.says("GPU Hang|MES failed|signaled seq"):
        update = fix(
            "Software hangs AMD's GPUs too. Update the kernel's driver, the GPU's firmware and ROCm, or go "
            "back to the last ones that worked."
        )
        has_other_nodes = facts.several_hosts or facts.platform == "slurm"
        remedies.insert(1 if has_other_nodes else 0, update)
        remedies.append(
            workaround(
                "If it is always at one step, turn off the custom kernel that runs there.", cost="speed"
            )
        )
    yield from remedies
    yield fix(
        "Drain the node, and reset the GPU or reboot. If the fault returns, have the GPU, its power and its "
        "links serviced."
    )
    yield confirm(
        "Read the driver's record, and test the GPU.",
        command=facts.gpu_tools.faults,
    )


CAUSE = Cause(
    id=CauseId.GPU_FAULT,
    title="A GPU has a hardware fault",
    about="The GPU reported an uncorrectable memory error or an NVLink error, or dropped off the bus. The "
    "job's code is not at fault.",
    advise=_advise,
    rules=_RULES,
    examples=(
        "RuntimeError: CUDA error: uncorrectable ECC error encountered",
        "NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus.",
        "NVRM: Xid (PCI:0000:3b:00): 48, pid=911, name=python",
    ),
    explains=(
        CauseId.CUDA_ERROR,
        CauseId.INVALID_DEVICE,
        CauseId.GPU_VISIBILITY,
        CauseId.PROCESS_CRASHED,
        CauseId.FABRIC_MANAGER,
        CauseId.P2P_UNSUPPORTED,
    ),
    cure=Cure.NODE,
    beyond_repair=True,
)
