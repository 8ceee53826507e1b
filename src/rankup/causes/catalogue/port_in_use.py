from collections.abc import Iterator

from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause
from rankup.report import Remedy


def _advise(facts: Facts) -> Iterator[Remedy]:
    port = facts.port or 29500
    free = port + 1 if port < 65535 else 29500
    flags = {
        "torchrun": f"torchrun --master-port {free} ...",
        "accelerate": f"accelerate launch --main_process_port {free} ...",
        "deepspeed": f"deepspeed --master_port {free} ...",
    }
    summary = "Use another port, the same on every node."
    if facts.launcher in flags:
        yield workaround(summary, command=flags[facts.launcher], cost="none")
    else:
        yield workaround(f"{summary} Launchers take it as --master-port.", MASTER_PORT=str(free), cost="none")
    owner = facts.owner or "the process that holds it, often a rank left over from the last run"
    yield fix(f"Free port {port}: end {owner}. Jobs that share a machine each need their own port.")
    yield confirm("See who listens on it.", command=f"ss -ltnp 'sport = :{port}'")


CAUSE = Cause(
    id="port-in-use",
    title="The rendezvous port is taken",
    about="The first rank opens a store on the master port, and another process already listens there: "
    "a second job, or the remains of one that hung. It also happens when two nodes both think they are "
    "node 0, or a script starts its own workers under a launcher.",
    advise=_advise,
)
