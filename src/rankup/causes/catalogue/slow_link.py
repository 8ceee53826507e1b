from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause, Cure
from rankup.report import Remedy


def _advise(facts: Facts) -> Iterator[Remedy]:
    if facts.variant == "port":
        yield workaround("Run without this node.", cost="another node, or fewer ranks")
        yield fix("Have the port's cable and transceivers cleaned, reseated or replaced.")
    else:
        yield workaround("Run without one of its two ends.", cost="another node, or fewer ranks")
        yield fix("Have the switches and cables between these hosts checked for errors and congestion.")
    yield confirm(
        "On the hosts, see the ports' rates and error counters.",
        command="ibstat; grep . /sys/class/infiniband/*/ports/*/counters/*err*; ip -s link",
    )


CAUSE = Cause(
    id=CauseId.SLOW_LINK,
    title="A network link is slow or has errors",
    about="Two hosts move data slowly between them, although each is fast with others. Or an RDMA port is "
    "down, runs at a lower rate than the same port on the other hosts, or its error counters rise. "
    "This is a warning, not a failure.",
    advise=_advise,
    cure=Cure.NODE,
)
