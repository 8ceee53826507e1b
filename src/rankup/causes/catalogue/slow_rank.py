from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause
from rankup.report import Remedy


def _advise(facts: Facts) -> Iterator[Remedy]:
    if facts.variant == "loader":
        yield fix("Give the DataLoader more workers, and keep them with persistent_workers=True.")
        yield fix("If that rank reads from slower storage or has larger samples, copy or reshuffle its data.")
    elif facts.variant == "gc":
        yield fix(
            "Collect garbage on all ranks at once: call gc.disable(), and gc.collect() every few hundred "
            "steps. gc.freeze() after the set-up makes each collection shorter."
        )
    elif facts.variant == "cpu":
        yield confirm("On that host, see what else uses the CPUs.", command="top -H -b -n 1 | head -30")
        yield fix(
            "Give the rank cores of its own: check its CPU affinity and the container's CPU limit, and that "
            "OMP_NUM_THREADS and the DataLoader's workers do not add up to more than there are."
        )
    elif facts.variant == "throttled":
        yield confirm(
            "On that host, see why the GPU runs slower.",
            command="nvidia-smi -q -d PERFORMANCE,CLOCK,TEMPERATURE,POWER",
        )
        yield fix("Have that GPU's cooling and power supply checked.")
    elif facts.variant == "kernels":
        yield fix("Give the ranks batches of like size and sequence length.")
        yield confirm("On that host, see whether the GPU is shared or capped.", command="nvidia-smi")
    else:
        yield fix(
            "Even out the work: give the ranks batches of like size and length, and move what only this "
            "rank does off the training thread."
        )
    if facts.variant in ("", "code", "loader"):
        yield confirm("Profile that rank beside one of the others, as with 'py-spy record --idle'.")
    if facts.variant != "gc":
        yield workaround(
            "If it is the same host in every run, run the job without that host.",
            cost="a restart, and another host or fewer ranks",
        )


CAUSE = Cause(
    id=CauseId.SLOW_RANK,
    title="One rank keeps the others waiting",
    about="Step after step, a rank comes late to its collectives, and that costs the job a tenth of its time "
    "or more. The usual reasons are its data loader, uneven work, garbage collection, a starved CPU or a "
    "throttled GPU. This is a warning, not a failure: rankup ends and evicts nothing for it.",
    advise=_advise,
)
