from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause, Milestone, Rule
from rankup.report import Remedy

_RULES = (
    Rule(
        "torch-detected",
        "The ranks called different collectives, or passed different shapes.",
        phrases=(
            "Detected mismatch between collectives",
            "Mismatched collective detected",
            "collective mismatch error",
            "is running collective:",
        ),
    ),
    Rule(
        "accelerate-detected",
        "The ranks passed tensors of different shapes to one collective.",
        phrases=("All shapes across devices must be valid",),
        variant="sizes",
    ),
    Rule(
        "wrong-size",
        "A rank received a message of another size than it expected, so the ranks are not in the same call.",
        phrases=(
            "op.preamble.length <= op.nbytes",
            "message truncated : receiving",
            "MPI_ERR_TRUNCATE",
            "Message truncated, error stack",
        ),
    ),
    Rule(
        "horovod",
        "Horovod found that the ranks submitted different tensors.",
        phrases=(
            "Mismatched ALL",
            "Mismatched BROADCAST",
            "Mismatched data types: One rank",
            "Mismatched MPI operations",
            "submitted to be reduced, gathered or broadcasted by subset",
        ),
        pattern="One rank|by subset",
        survived_by=Milestone.PROGRESS,
    ),
    Rule(
        "sharded-order",
        "The ranks of a sharded model ran its parts in different orders.",
        phrases=(
            "Forward order differs across ranks",
            "Detected a disagreement on list",
            "disagreement between rank0 and",
        ),
    ),
    Rule(
        "garbled-object",
        "An object collective received bytes meant for another call, so the ranks are not in the same call.",
        phrases=(
            "more than 1EB memory",
            "UnpicklingError",
            "Ran out of input",
            "negative dimension",
            "Storage size calculation overflowed",
        ),
        during=r"_object\b|_object_list|_tensor_to_object",
        confidence="likely",
    ),
    Rule(
        "backend-mismatch",
        "The ranks called different collectives, or passed different shapes.",
        phrases=("rankup: ranks disagree on",),
        blames=r"; ranks? ([\d,\s-]+) called",
    ),
)


_BOTH_WAYS = "Let one side {} first, or post both calls together with batch_isend_irecv."
_FIXES = {
    "send-first": "Each rank sends before it receives, and a send waits for its receiver. "
    + _BOTH_WAYS.format("receive"),
    "recv-first": "Each rank receives before it sends. " + _BOTH_WAYS.format("send"),
    "full_tensor": "full_tensor() gathers from every rank of the mesh. Call it on all ranks, and use the "
    "result on one.",
    "checkpoint": "A distributed checkpoint is a collective. Save and load on all ranks, not under "
    "'if rank == 0'; or pass no_dist=True for tensors that are not sharded.",
}


def _advise(facts: Facts) -> Iterator[Remedy]:
    if facts.variant in _FIXES:
        yield fix(_FIXES[facts.variant])
        return
    if facts.variant == "sizes":
        yield fix("Pass tensors of one size and type on every rank. Pad uneven shards to the largest.")
    if facts.shows("ALL_?GATHER_BASE|REDUCE_SCATTER_BASE|Forward order|disagreement|/zero/|/fsdp/"):
        yield fix(
            "Under ZeRO-3 or FSDP every module that runs is a collective, so all ranks must run the same "
            "ones. Give a branch that some batches skip (an image encoder, an expert) a dummy input."
        )
        yield workaround("Keep the parameters whole: ZeRO-2, or DDP.", cost="more GPU memory")
        yield confirm("See which call each rank is waiting in.", command="rankup run -- <the job's command>")
        return
    yield fix(
        "Make every rank call the same collectives in the same order, with the same shapes. Look for one "
        "under 'if rank == 0', a skipped batch, or loaders of different lengths."
    )
    yield workaround(
        "For uneven data, use drop_last=True or DDP's join() context.", cost="a few samples of each epoch"
    )
    yield confirm("See which call each rank is waiting in.", command="rankup run -- <the job's command>")


CAUSE = Cause(
    id=CauseId.COLLECTIVE_MISMATCH,
    title="Ranks called different collectives",
    about="Collectives are matched by order alone. When one rank skips or adds a call, or passes another "
    "shape, the job hangs, fails, or silently adds up unrelated tensors.",
    advise=_advise,
    rules=_RULES,
    examples=(
        "RuntimeError: Detected mismatch between collectives on ranks. Rank 0 is running collective: "
        "CollectiveFingerPrint(SequenceNumber=7, OpType=ALLREDUCE)",
        "gloo::EnforceNotMet: [enforce fail at gloo/transport/tcp/pair.cc:446] op.preamble.length <= "
        "op.nbytes. 4096 vs 8",
        "HorovodInternalError: Mismatched ALLREDUCE tensor shapes: One rank sent a tensor of shape [8], but "
        "another rank sent a tensor of shape [6].",
    ),
    explains=(CauseId.COLLECTIVE_TIMEOUT, CauseId.PROCESS_CRASHED, CauseId.GPU_OOM, CauseId.HOST_OOM),
    blames_reporter=False,
    in_script=True,
)
