from collections.abc import Iterator

from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause, Rule, Weight
from rankup.report import Remedy

_RULES = (
    Rule(
        "watchdog",
        "A collective timed out. The ranks that say so waited for one that was slow, stuck or gone.",
        phrases=(
            "Watchdog caught collective operation timeout",
            "milliseconds before timing out",
            "Timeout at NCCL work",
            "Caught collective operation timeout",
            "Work timed out after",
            "Found key in store: NCCLABORTEDCOMM",
            "NCCL operation timed out",
            "NCCL timeout in",
            "Operation timed out!",
        ),
        weight=Weight.SYMPTOM,
        example="[rank2]:[E ProcessGroupNCCL.cpp:616] [Rank 2] Watchdog caught collective operation "
        "timeout: WorkNCCL(SeqNum=812, OpType=ALLREDUCE, NumelIn=64, NumelOut=64, Timeout(ms)=600000) "
        "ran for 600031 milliseconds before timing out.",
        near_miss="[rank2]:[I ProcessGroupNCCL.cpp:905] ProcessGroupNCCL initialization options: "
        "TIMEOUT(ms): 600000",
    ),
    Rule(
        "nccl2-watchdog",
        "A collective timed out. The ranks that say so waited for one that was slow, stuck or gone.",
        phrases=(
            "] Operation timed out after",
            "timeout watchdog detected operation timeout",
            "timeout - collective operation timed out",
            "Work timed out during finalize",
        ),
        pattern=r"\[TC\]|due to timeout|during finalize",
        weight=Weight.SYMPTOM,
        variant="nccl2",
        example="[rank2]:[E301 10:00:00.244730460 WorkNCCL.cpp:379] [TC][rank=2][name=0] Operation timed "
        "out after 600012 ms",
        near_miss="[upload] Operation timed out after 30001 milliseconds with 0 bytes received",
    ),
    Rule(
        "gloo-timeout",
        "A collective timed out. The ranks that say so waited for one that was slow, stuck or gone.",
        phrases=(
            "operation to complete",
            "Error waiting on exit barrier",
            "Read timeout [",
            "Write timeout [",
            "failed to pass monitoredBarrier",
            "timed out in monitoredBarrier",
            "Application timeout caused pair closure",
        ),
        pattern="time|monitoredBarrier|exit barrier",
        blames=r"Ranks? ([\d,\s]+) failed to pass",
        weight=Weight.SYMPTOM,
        example="RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:81] Timed out waiting 1800000ms for "
        "send operation to complete",
        near_miss="Waiting for the save operation to complete",
    ),
    Rule(
        "watchdog-aftermath",
        "PyTorch's watchdog gave up on a collective, or got stuck itself.",
        phrases=(
            "watchdog got stuck for",
            "Heartbeat monitor timed out",
            "collective timeout from",
            "Received a dump signal",
            "Observed flight recorder dump signal",
            "First PG on this rank that detected no heartbeat",
            "Received a global",
            "Received a timeout signal",
        ),
        pattern="watchdog|heartbeat|timeout|dump",
        weight=Weight.SYMPTOM,
        confidence="likely",
        example="[rank0]:[F ProcessGroupNCCL.cpp:1224] [PG 0 Rank 0] ProcessGroupNCCL's watchdog got "
        "stuck for 600 seconds without making progress",
        near_miss="[rank0]:[I ProcessGroupNCCL.cpp:1100] [PG 0 Rank 0] Process group watchdog thread "
        "started!",
    ),
    Rule(
        "backend-timeout",
        "A collective timed out: a rank was frozen or cut off, or no data moved.",
        phrases=("rankup: timed out after",),
        unless="did not (?:call|join)",
        blames=r"ranks? ([\d,\s-]+) did not answer",
        weight=Weight.SYMPTOM,
        example="rankup.backend.errors.PeerTimeoutError: rankup: timed out after 30 s in barrier(), "
        "collective 7 of group 0: rank 2 did not answer",
        near_miss="rankup.backend.errors.PeerTimeoutError: rankup: timed out after 30 s in barrier(), "
        "collective 7 of group 0: rank 2 did not call it",
    ),
    Rule(
        "watchdog-teardown",
        "PyTorch's watchdog ended the job after a timeout or an error; the line with the reason is missing.",
        phrases=(
            "detected by watchdog at work",
            "Some NCCL operations have failed or timed out",
            "To avoid data inconsistency, we are taking",
        ),
        weight=Weight.VAGUE,
        confidence="possible",
        example="[E ProcessGroupNCCL.cpp:414] Some NCCL operations have failed or timed out.",
        near_miss="All NCCL operations have completed.",
    ),
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    if facts.variant == "nccl2":
        yield confirm(
            "This PyTorch does not log which collective it was, but each rank that timed out has dumped its "
            "Flight Recorder (TORCH_FR_DUMP_TEMP_FILE moves the files). Gather them from every node.",
            command="rankup explain ~/.cache/torch/comm_lib_trace_rank_*",
        )
    yield confirm(
        "Those who report a timeout are the ones that waited. Rerun under rankup to see who did not come.",
        command="rankup run -- <the job's command>",
    )
    if facts.backend in ("", "nccl") and facts.variant != "nccl2":
        # Every release reads these names. The newest prefer TORCH_FR_*, and dump without being asked.
        yield confirm(
            "Or have PyTorch dump its Flight Recorder, and give the dumps to 'rankup explain'.",
            TORCH_NCCL_TRACE_BUFFER_SIZE="2000",
            TORCH_NCCL_DUMP_ON_TIMEOUT="1",
        )
    now = f" (now {facts.timeout_s} s)" if facts.timeout_s else ""
    yield workaround(
        f"If one rank is only slow, as when it saves, raise init_process_group's timeout{now}.",
        cost="a real hang is noticed later",
    )
    yield fix("Move long work on one rank out from between collectives, and keep all ranks' calls in step.")


CAUSE = Cause(
    id="collective-timeout",
    title="A collective timed out",
    about="Some ranks waited in a collective until the timeout, and the log does not say why. A rank was "
    "slow, stuck or dead, took another path through the code, or the network dropped the traffic.",
    advise=_advise,
    rules=_RULES,
)
