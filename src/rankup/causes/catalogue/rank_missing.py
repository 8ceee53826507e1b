from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause, Milestone, Rule, Weight
from rankup.report import Remedy

_RULES = (
    Rule(
        "clients-missing",
        "Not every rank reached the rendezvous store before the timeout.",
        phrases=(
            "waiting for clients",
            "clients joined",
            "Timed out initializing process group",
            "RendezvousTimeoutError",
        ),
        unless="exit barrier|keep-alive|to shutdown",
        weight=Weight.SYMPTOM,
    ),
    Rule(
        "store-barrier",
        "Ranks keep waiting at start-up for others that have not joined.",
        phrases=("Waiting in store based barrier",),
        weight=Weight.HINT,
        confidence="likely",
        survived_by=Milestone.NETWORK,
    ),
    Rule(
        "store-wait",
        "The store was reached, but another rank never wrote the key that this one waited for.",
        phrases=("Socket Timeout", "Wait timeout", "waitForInput: poll for socket", "waitForInput: socket"),
        unless="ncclUniqueId|exit barrier|terminal_state",
        during=r"^(?![\s\S]*(?:_exit_barrier|c10d_rendezvous_backend))",
        weight=Weight.SYMPTOM,
        confidence="likely",
    ),
    Rule(
        "nccl-id-wait",
        "Rank 0 never started NCCL while the others waited for it: it is missing, or busy with something "
        "long.",
        phrases=("ncclUniqueId from",),
        pattern="timeout|timed out",
        weight=Weight.SYMPTOM,
        confidence="possible",
    ),
    Rule(
        "nccl2-init-timeout",
        "NCCL's set-up timed out: a rank never began it, or the ranks cannot reach each other.",
        phrases=("NCCL communicator timed out after", "NCCL split failed timed out after"),
        weight=Weight.SYMPTOM,
        confidence="possible",
    ),
    Rule(
        "framework-join",
        "Not every process joined the framework's own start-up before the timeout.",
        phrases=(
            "Wait_for_all_tasks_to_register",
            "PjRT_Client_Connect",
            "CoordinationService/RegisterTask",
            "cluster registration failed",
            "waited too long for some tasks to show up",
            "GetKeyValue() timed out",
            "Getting local topologies failed",
            "Timed out waiting for engine core processes",
            "Did not receive response from front-end",
            "Message Queue timed out waiting for all ranks",
        ),
        pattern="time(?:d)? out|times out|DEADLINE|failed|within",
        weight=Weight.SYMPTOM,
        confidence="likely",
    ),
    Rule(
        "ray-train-start",
        "Ray Train could not start all its workers before the timeout.",
        phrases=("worker group startup timed out",),
        weight=Weight.SYMPTOM,
        confidence="likely",
        survived_by=Milestone.PROGRESS,  # it tries again while the cluster grows
    ),
    Rule(
        "ranks-disagree",
        "The ranks disagree about the size of the job, or two have the same number.",
        phrases=("mismatch in rank count", "has already checked in", "mismatch in info from procs"),
    ),
    Rule(
        "backend-join",
        "Not every rank joined the process group before the timeout.",
        phrases=("rankup: timed out after",),
        pattern="did not join",
        blames=r"ranks? ([\d,\s-]+) did not join",
        weight=Weight.SYMPTOM,
    ),
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    if facts.named_timeout:
        yield workaround(
            f"If it is only slow to load or to compile, raise {facts.named_timeout}.",
            cost="a hang is noticed later",
        )
    elif facts.says("ncclUniqueId from"):
        yield fix(
            "Rank 0 had joined, and then did not make this group's first call in time. Do its long work, "
            f"such as preparing data or saving, before the job, or raise {facts.timeout_setting}."
        )
    count = f"all {facts.world_size}" if facts.world_size else "all"
    sizes = "--nnodes and --nproc-per-node" if facts.takes_torchruns_flags else "sizes"
    yield fix(
        f"Start {count} ranks: the same {sizes} everywhere, and each --node-rank once. "
        "If a missing rank did start, a firewall or security group most often keeps it from node 0's port. "
        "Its own log says."
    )
    if "lightning" in facts.frameworks and facts.at_start:
        yield fix(
            "Under Slurm, Lightning starts no ranks: use srun, with --ntasks-per-node equal to its devices."
        )
    elif facts.platform == "slurm" and facts.takes_torchruns_flags:
        yield fix(
            "Start one launcher on each node, and let the node rank expand inside the step.",
            command="srun --ntasks-per-node=1 bash -c 'torchrun --node-rank $SLURM_NODEID ...'",
        )
    yield workaround(
        "If a node is only slow to start, raise the timeout of init_process_group and of the rendezvous.",
        command=facts.torchrun("--rdzv-conf timeout=3600,join_timeout=3600"),
        cost="a node that never comes is noticed later",
    )
    yield confirm(
        "Run this on every node, with the job's flags, to see who is missing.", command="rankup check ..."
    )


CAUSE = Cause(
    id=CauseId.RANK_MISSING,
    title="Not all ranks joined",
    about="The store was reached, but fewer ranks joined than the world size. A node was never "
    "started, died early, was given a node rank twice, or the nodes disagree about the size of the job.",
    advise=_advise,
    rules=_RULES,
    examples=(
        "torch.distributed.DistStoreError: Timed out after 901 seconds waiting for clients. 3/4 clients "
        "joined.",
        "Waiting in store based barrier to initialize process group for rank: 1, key: "
        "store_based_barrier_key:1 (world_size=4, worker_count=2, timeout=0:30:00)",
        "torch.distributed.DistStoreError: wait timeout after 900000ms, keys: /none/torchelastic/role_info/1",
    ),
    is_symptom=True,
)
