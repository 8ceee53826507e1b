from collections.abc import Iterator

from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause
from rankup.report import Remedy


def _advise(facts: Facts) -> Iterator[Remedy]:
    count = f"all {facts.world_size}" if facts.world_size else "all"
    yield fix(
        f"Start {count} ranks: the same --nnodes and --nproc-per-node everywhere, and each --node-rank once. "
        "If a missing rank did start, its own log says why it did not arrive."
    )
    if facts.platform == "slurm":
        yield fix(
            "Start one launcher on each node, and let the node rank expand inside the step.",
            command="srun --ntasks-per-node=1 bash -c 'torchrun --node-rank $SLURM_NODEID ...'",
        )
    yield workaround(
        "If a node is only slow to start, raise the timeout of init_process_group and of the rendezvous.",
        command="torchrun --rdzv-conf timeout=3600,join_timeout=3600 ...",
        cost="a node that never comes is noticed later",
    )
    yield confirm("On every node, with the job's flags: it names who is missing.", command="rankup check ...")


CAUSE = Cause(
    id="rank-missing",
    title="Not all ranks joined",
    about="The store was reached, but fewer ranks arrived than the world size promises. A node was never "
    "started, died early, was given a node rank twice, or the nodes disagree about the size of the job.",
    advise=_advise,
)
