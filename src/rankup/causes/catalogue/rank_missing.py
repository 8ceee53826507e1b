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
            "Timed out waiting for other ranks",
            "workers to join",
            "Timed out waiting for all",
        ),
        unless="exit barrier|keep-alive|to shutdown",
        weight=Weight.SYMPTOM,
        example="torch.distributed.DistStoreError: Timed out after 901 seconds waiting for clients. 3/4 "
        "clients joined.",
        near_miss="[I] Rendezvous complete for workers. Result: restart_count=0",
    ),
    Rule(
        "store-barrier",
        "Ranks keep waiting at start-up for others that have not joined.",
        phrases=("Waiting in store based barrier",),
        weight=Weight.HINT,
        confidence="likely",
        survived_by=Milestone.NETWORK,
        example="Waiting in store based barrier to initialize process group for rank: 1, key: "
        "store_based_barrier_key:1 (world_size=4, worker_count=2, timeout=0:30:00)",
        near_miss="Rank 1: Completed store-based barrier for key:store_based_barrier_key:1 with 4 nodes.",
    ),
    Rule(
        "store-wait",
        "The store was reached, but what another rank should have put there never came.",
        phrases=(
            "Socket Timeout",
            "wait timeout after",
            "Wait timeout",
            "waitForInput: poll for socket",
            "waitForInput: socket",
        ),
        unless="ncclUniqueId|exit barrier|terminal_state",
        during=r"^(?![\s\S]*(?:_exit_barrier|c10d_rendezvous_backend))",
        weight=Weight.SYMPTOM,
        confidence="likely",
        example="torch.distributed.DistStoreError: wait timeout after 900000ms, keys: "
        "/none/torchelastic/role_info/1",
        near_miss="torch.distributed.DistStoreError: wait timeout after 300000ms, keys: "
        "/torchelastic/agent/terminal_state/last_member",
    ),
    Rule(
        "nccl-id-wait",
        "Rank 0 never started NCCL while the others waited for it: it is missing, or busy with something "
        "long.",
        phrases=("ncclUniqueId from",),
        pattern="timeout|timed out",
        unless="reset by|closed|broken pipe",
        weight=Weight.SYMPTOM,
        confidence="possible",
        example="RuntimeError: [3] is setting up NCCL communicator and retrieving ncclUniqueId from [0] "
        "via c10d key-value store by key '0', but store->get('0') got error: Socket Timeout",
        near_miss="RuntimeError: [3] is setting up NCCL communicator and retrieving ncclUniqueId from [0] "
        "via c10d key-value store by key '0', but store->get('0') got error: Broken pipe",
    ),
    Rule(
        "nccl2-init-timeout",
        "NCCL's set-up timed out: a rank never began it, or the ranks cannot reach each other.",
        phrases=("NCCL communicator timed out after", "NCCL split failed timed out after"),
        weight=Weight.SYMPTOM,
        confidence="possible",
        example="torch.distributed.DistBackendError: Failed to initialize NCCL communicator timed out after "
        "600000 ms",
        near_miss="RuntimeError: Failed to initialize NCCL communicator: unhandled system error",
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
            "worker group startup timed out",
            "Message Queue timed out waiting for all ranks",
            "EI0006",
            "Getting socket times out",
        ),
        pattern="time(?:d)? out|times out|DEADLINE|failed",
        weight=Weight.SYMPTOM,
        confidence="likely",
        example="DEADLINE_EXCEEDED: Barrier timed out. Id: [Init]Wait_for_all_tasks_to_register::0.",
        near_miss="Barrier([Init]Wait_for_all_tasks_to_register::0) has passed with status: OK",
    ),
    Rule(
        "ranks-disagree",
        "The ranks disagree about the size of the job, or two have the same number.",
        phrases=("mismatch in rank count", "has already checked in", "mismatch in info from procs"),
        example="gpu1:90:95 [0] bootstrap.cc:130 NCCL WARN Bootstrap Root : rank 1 of 4 ranks has already "
        "checked in",
        near_miss="gpu1:90:95 [0] NCCL INFO Bootstrap timings total 0.02 (create 0.00, send 0.00, recv 0.01)",
    ),
    Rule(
        "backend-join",
        "Not every rank joined the process group before the timeout.",
        phrases=("rankup: timed out after",),
        pattern="did not join",
        blames=r"ranks? ([\d,\s-]+) did not join",
        weight=Weight.SYMPTOM,
        example="rankup.backend.errors.PeerTimeoutError: rankup: timed out after 30 s in the start of "
        "group 0: ranks 2, 3 did not join",
        near_miss="rankup.backend.errors.PeerTimeoutError: rankup: timed out after 30 s in barrier(), "
        "collective 7 of group 0: rank 2 did not answer",
    ),
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    count = f"all {facts.world_size}" if facts.world_size else "all"
    yield fix(
        f"Start {count} ranks: the same --nnodes and --nproc-per-node everywhere, and each --node-rank once. "
        "If a missing rank did start, its own log says why it did not arrive."
    )
    if "lightning" in facts.frameworks and facts.at_start:
        yield fix(
            "Under Slurm, Lightning starts no ranks: use srun, with --ntasks-per-node equal to its devices."
        )
    elif facts.platform == "slurm":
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
    id=CauseId.RANK_MISSING,
    title="Not all ranks joined",
    about="The store was reached, but fewer ranks arrived than the world size promises. A node was never "
    "started, died early, was given a node rank twice, or the nodes disagree about the size of the job.",
    advise=_advise,
    rules=_RULES,
    is_symptom=True,
)
