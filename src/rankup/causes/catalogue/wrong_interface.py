from collections.abc import Iterator

from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause
from rankup.report import Remedy


def _advise(facts: Facts) -> Iterator[Remedy]:
    instead = f", in place of {facts.interface}" if facts.interface else ""
    yield workaround(
        f"On each node, name the interface that reaches the other nodes{instead}. Write it without spaces "
        "or quotes; Gloo needs the exact name.",
        cost="none",
        **facts.interface_settings(),
    )
    yield fix("Keep the setting in the job's environment, or NCCL's in /etc/nccl.conf on each node.")
    yield confirm(
        "List the interfaces, and see which one leads to another node.",
        command="ip -br addr; ip route get <another node's address>",
    )


CAUSE = Cause(
    id="wrong-interface",
    title="The wrong network interface was chosen",
    about="NCCL takes the first interface that matches, without testing it. A container bridge, loopback, a "
    "link-local address or another subnet leads nowhere, and a name that does not exist matches nothing.",
    advise=_advise,
)
