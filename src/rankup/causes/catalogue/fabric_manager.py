from collections.abc import Iterator

from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause
from rankup.report import Remedy


def _advise(facts: Facts) -> Iterator[Remedy]:
    if facts.variant != "not-running":
        yield workaround(
            "Do without NVLink SHARP.", NCCL_NVLS_ENABLE="0", cost="somewhat slower all-reduce; NVLink stays"
        )
    if facts.variant == "imex":
        yield workaround("Do without multi-node NVLink.", NCCL_MNNVL_ENABLE="0", cost="nodes use the network")
        yield fix("Run nvidia-imex on every node, and give the job an IMEX channel.")
    else:
        yield fix(
            "Run the fabric manager of exactly the driver's version. If it was restarted, reset the GPUs too.",
            command="sudo systemctl enable --now nvidia-fabricmanager",
        )
    yield confirm(
        "The fabric's state should be 'Completed'.",
        command="systemctl status nvidia-fabricmanager; nvidia-smi -q | grep -A 2 Fabric",
    )


CAUSE = Cause(
    id="fabric-manager",
    title="The NVSwitch fabric is not ready",
    about="Machines with NVSwitch need the fabric manager service. Without it CUDA does not start (error "
    "802); when it is out of step with the GPUs, NCCL cannot set up NVLS multicast memory.",
    advise=_advise,
)
