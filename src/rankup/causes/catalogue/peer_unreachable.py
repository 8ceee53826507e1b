from collections.abc import Iterator

from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause
from rankup.report import Remedy


def _advise(facts: Facts) -> Iterator[Remedy]:
    where = "NetworkPolicy" if facts.platform == "kubernetes" else "cloud security group"
    yield fix(
        "Allow TCP on all ports, in both directions, between the nodes' private addresses: in the "
        f"{where} and in each host's firewall (iptables, nftables, ufw, firewalld). Every rank listens "
        "on random ports, so opening the master port is not enough."
    )
    yield workaround(
        "Start the job with rankup, which can carry all traffic through the master port.",
        command="rankup run <torchrun's flags> <script>",
        cost="much less bandwidth than NCCL",
    )
    target = facts.word("address", "peer")
    yield confirm(
        "With the job stopped, listen on a spare port on the peer (nc -l 45000) and connect from this node.",
        command=f"nc -vz -w 5 {target} 45000",
    )


CAUSE = Cause(
    id="peer-unreachable",
    title="A rank cannot connect to its peer",
    about="The ranks met at the store, but a direct connection between two of them timed out or had no "
    "route. NCCL and Gloo listen on ports that the kernel picks, which a firewall or security group that "
    "opens only the master port drops.",
    advise=_advise,
)
