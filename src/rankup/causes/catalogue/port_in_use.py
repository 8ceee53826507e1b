import itertools
from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause, Milestone, Rule, Weight
from rankup.causes.nccl_patterns import NOT_FATAL
from rankup.report import Remedy

# torch's store is written in C++, so an error of Python's socket module is about another port.
# So are ZeroMQ's, and the bare words, which Flask prints.
_PYTHON_SOCKET = r"\[(?:Errno \d+|WinError 10048)\]|ZMQError|^Address already in use$"
_GOES_ON = "ignoring|trying port|prometheus|tensorboard"

_RULES = (
    Rule(
        "store-bind",
        "The rendezvous store could not start: {port} is taken.",
        phrases=(
            "Address already in use",
            "EADDRINUSE",
            "Only one usage of each socket address",
            "system error: 10048",
            "errno: 98",
            "Ray is trying to start at",
        ),
        unless=rf"{NOT_FATAL}|{_PYTHON_SOCKET}|{_GOES_ON}|\b(?:RAS|UDS)\b|ras/|28028|^\[W.{{0,40}}socket\.cpp",
        survived_by=Milestone.READY,
    ),
    Rule(
        "own-port",
        "A port that the script itself listens on is taken. It is not the port of the rendezvous.",
        phrases=("Address already in use", "WinError 10048"),
        pattern=_PYTHON_SOCKET,
        unless=_GOES_ON,
        variant="own-port",
        survived_by=Milestone.READY,
    ),
    Rule(
        "store-listen",
        "The rendezvous store could not open {port}; most often that is taken.",
        phrases=("server socket has failed to listen", "server socket has failed to bind"),
        unless=r"errno: (?:97|99|13|24)\b|10049|10013|ignoring|EACCES|EMFILE|EADDRNOTAVAIL|EAFNOSUPPORT",
        weight=Weight.HINT,
        confidence="likely",
        survived_by=Milestone.READY,
    ),
    Rule(
        "not-a-store",
        "Another program answers on the port of the rendezvous store.",
        phrases=("Ping failed, invalid",),
        confidence="likely",
        survived_by=Milestone.NETWORK,
    ),
    Rule(
        "launcher-port",
        "The launcher found {port} taken.",
        phrases=("another process is utilizing it", "is already in use", "port already in use"),
        pattern=r"\bport\b",
        unless="trying|will attempt|instead|using (?:the )?(?:next|port)",
        survived_by=Milestone.READY,
    ),
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    if facts.says("Ray is trying to start"):
        yield fix("End the cluster that an earlier job left.", command="ray stop --force")
        yield workaround("Start this one on another port.", command="ray start --head --port 0", cost="none")
        yield confirm("See whose cluster it is.", command="ray status")
        return
    if facts.engine:
        inner = {"vllm": "VLLM_PORT, and for NIXL VLLM_NIXL_SIDE_CHANNEL_PORT", "sglang": "--nccl-port"}
        own = f", and for those inside it {inner[facts.engine]}" if facts.engine in inner else ""
        yield fix(
            f"Give each engine on a host ports of its own, far apart: --port{own}. "
            "Engines that start together can pick the same free one."
        )
        yield fix("End the process that holds it, often an engine left over from the last run.")
        yield confirm("See which processes listen on which ports.", command="ss -ltnp")
        return
    if facts.variant == "own-port":
        yield fix("If every rank opens that port, open it on one rank of each host, or add LOCAL_RANK to it.")
        yield workaround("Give that server another port. The traceback shows which it is.", cost="none")
        yield confirm("See which processes listen on which ports.", command="ss -ltnp")
        return
    port = facts.port or 29500
    candidates = itertools.chain(range(port + 1 if port >= 1024 else 29500, 65536), itertools.count(29500))
    free = next(each for each in candidates if each not in facts.ports_tried)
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
    if facts.said:
        yield fix(
            "If every port is taken, two of the job's own processes open it. Start one launcher on each node "
            "(srun --ntasks-per-node=1), each with its own node rank, and none around a script that spawns."
        )
    yield confirm("See who listens on it.", command=f"ss -ltnp 'sport = :{port}'")


CAUSE = Cause(
    id=CauseId.PORT_IN_USE,
    title="The rendezvous port is taken",
    about="The first rank opens a store on the master port, and another process already listens there: "
    "a second job, or a process left from one that hung. It also happens when two nodes both think they are "
    "node 0, or a script starts its own workers under a launcher.",
    advise=_advise,
    rules=_RULES,
    examples=(
        "RuntimeError: The server socket has failed to bind to [::]:29511 (errno: 98 - Address already in "
        "use).",
        "[E socket.cpp:462] [c10d] The server socket has failed to listen on any local network address.",
        "ConnectionError: Tried to launch distributed communication on port `29500`, but another process is "
        "utilizing it.",
    ),
    explains=(CauseId.MASTER_UNREACHABLE, CauseId.RANK_MISSING, CauseId.PEER_EXITED),
    at_launch=True,
)
