from collections.abc import Iterator

from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause
from rankup.report import Remedy


def _advise(facts: Facts) -> Iterator[Remedy]:
    port = facts.port or "<port>"
    yield fix(
        "Start node 0 too, give every node an address of node 0 that it can reach (not localhost, nor a "
        f"public address behind NAT), and allow TCP to port {port} in the cloud's and the host's firewall."
    )
    yield workaround(
        "On a single machine, meet on loopback.", command="torchrun --standalone ...", cost="one node only"
    )
    yield confirm(
        "While node 0 waits, try its port from this node. 'Refused' means that nothing listens, so read "
        "node 0's log; silence means a firewall or a wrong address.",
        command=f"nc -vz -w 5 {facts.word('address', 'master')} {port}",
    )


CAUSE = Cause(
    id="master-unreachable",
    title="The rendezvous store cannot be reached",
    about="Every rank begins by connecting to MASTER_ADDR:MASTER_PORT. That connection was refused, timed "
    "out or had no route: node 0 is not running, the address is wrong, or a firewall is in the way.",
    advise=_advise,
)
