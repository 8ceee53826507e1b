from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause, Cure, Rule, Weight
from rankup.report import Remedy

_RULES = (
    Rule(
        "iommu-fault",
        "The IOMMU blocked a GPU's access to its peer.",
        phrases=("IO_PAGE_FAULT",),
        pattern="nvidia|amdgpu",
        weight=Weight.HINT,
        confidence="likely",
    ),
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    yield workaround(
        "Turn peer-to-peer transfers off. If the job then runs, this was the cause.",
        NCCL_P2P_DISABLE="1",
        cost="traffic goes through host memory, NVLink's too; NCCL_P2P_LEVEL=NVL keeps NVLink",
    )
    yield fix("Disable PCIe ACS and the IOMMU (VT-d, AMD-Vi) in the BIOS, or boot with iommu=pt.")
    yield confirm("'SrcValid+' on a bridge means that ACS is on.", command="sudo lspci -vvv | grep ACSCtl")


CAUSE = Cause(
    id=CauseId.P2P_HANG,
    title="Peer-to-peer transfers between GPUs hang",
    about="The driver says that two GPUs can reach each other, so NCCL links them by P2P and finishes its "
    "set-up. PCIe access control (ACS) or the IOMMU then drops the writes, and the first collective spins "
    "for ever, with the GPUs at 100%.",
    advise=_advise,
    rules=_RULES,
    examples=(
        "nvidia 0000:41:00.0: AMD-Vi: Event logged [IO_PAGE_FAULT domain=0x000f address=0xc0139070 "
        "flags=0x0020]",
    ),
    explains=(CauseId.COLLECTIVE_TIMEOUT,),
    cure=Cure.NODE,
)
