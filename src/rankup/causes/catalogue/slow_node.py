from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause, Cure
from rankup.report import Remedy


def _advise(facts: Facts) -> Iterator[Remedy]:
    yield workaround("Run without this node.", cost="another node, or fewer ranks")
    if facts.variant in ("", "cpu"):
        yield fix("End what else uses its CPUs, or have their cooling and frequency settings checked.")
        yield confirm(
            "On that host, see what runs, and how fast.", command="top -b -n 1 | head -20; lscpu | grep MHz"
        )
    if facts.variant in ("", "network"):
        yield fix("If its network is slow, have its card, its cable and its port on the switch checked.")
        yield confirm(
            "On that host, see the links' rates and errors.", command="ibstat; ip -s link; tc qdisc"
        )
    if facts.variant == "shared":
        yield fix("End the other process, if it is left over from an earlier job.")
        yield confirm("On that host, see who uses the GPUs.", command=facts.gpu_tools.users)


CAUSE = Cause(
    id=CauseId.SLOW_NODE,
    title="One node is much slower than its peers",
    about="In two measurements by `rankup check`, the node computed much more slowly than those with the "
    "same hardware, or moved data slowly whoever its partner was. This is a warning, not a failure: "
    "the whole job would run at its pace.",
    advise=_advise,
    cure=Cure.NODE,
)
