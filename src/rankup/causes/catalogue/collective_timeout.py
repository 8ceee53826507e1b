from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, start_up_tests, workaround
from rankup.causes.engines import without_custom_kernels
from rankup.causes.model import Cause, Milestone, Rule, Weight
from rankup.report import Remedy

_RULES = (
    Rule(
        "watchdog",
        "A collective timed out. The ranks that report it waited for one that was slow, stuck or gone.",
        phrases=(
            "milliseconds before timing out",
            "Timeout at NCCL work",
            "Caught collective operation timeout",
            "Found key in store: NCCLABORTEDCOMM",
            "NCCL operation timed out",
            "NCCL timeout in",
            "Operation timed out!",
            "timed out in blocking wait",
        ),
        unless="timeout increase",
        weight=Weight.SYMPTOM,
    ),
    Rule(
        "nccl2-watchdog",
        "A collective timed out. The ranks that report it waited for one that was slow, stuck or gone.",
        phrases=(
            "] Operation timed out after",
            "timeout watchdog detected operation timeout",
            "timeout - collective operation timed out",
            "Work timed out during finalize",
        ),
        pattern=r"\[TC\]|due to timeout|during finalize",
        weight=Weight.SYMPTOM,
        variant="nccl2",
    ),
    Rule(
        "gloo-timeout",
        "A collective timed out. The ranks that report it waited for one that was slow, stuck or gone.",
        phrases=(
            "ms for send operation",
            "ms for recv operation",
            "Read timeout [",
            "Write timeout [",
            "failed to pass monitoredBarrier",
            "timed out in monitoredBarrier",
            "Application timeout caused pair closure",
            "CollectiveTimeoutError",
        ),
        pattern="time|monitoredBarrier",
        blames=r"Ranks? ([\d,\s]+) failed to pass",
        weight=Weight.SYMPTOM,
    ),
    Rule(
        "exit-barrier",
        "This node's ranks ended, and its launcher waited in vain for the other nodes' to end too.",
        phrases=("Error waiting on exit barrier", "Socket Timeout", "wait timeout after"),
        unless=r"Elapsed: \d\d?\.",  # no timeout: node 0 has left first, with the store
        during="exit.barrier|terminal_state",
        weight=Weight.ECHO,
        confidence="likely",
    ),
    Rule(
        "serving-watchdog",
        "The inference engine gave up on a step that its workers never finished.",
        phrases=(
            "watchdog timeout (",
            "Engine iteration timed out",
            "RPC call to",
            "RayChannelTimeoutError",
            "could finish the model loading, but there are other ranks",
        ),
        pattern=r"watchdog timeout|timed out|model loading|RayChannelTimeoutError: ",
        unless="HCCL|soft=True",
        weight=Weight.SYMPTOM,
        confidence="likely",
        variant="serving",
    ),
    Rule(
        "serving-wait",
        "The inference engine keeps waiting for a worker, which hangs or is busy for long.",
        phrases=(
            "No available shared memory broadcast block",
            "No available block found in",
            "get a response from detokenizer",
        ),
        weight=Weight.HINT,
        confidence="possible",
        variant="serving",
        survived_by=Milestone.PROGRESS,
    ),
    Rule(
        "deepep",
        "DeepEP's exchange of tokens timed out. The ranks that report it waited for another.",
        phrases=("DeepEP",),
        pattern=r"DeepEP [\w\s():-]{0,50}\btimeout(?:,| \(| for | check)|DeepEP error: CPU recv timeout",
        unless="Warning: DeepEP",  # it has masked that rank, and goes on
        weight=Weight.SYMPTOM,
        variant="deepep",
        explains=(CauseId.CUDA_ERROR,),  # its kernels end themselves with a trap
    ),
    Rule(
        "xla",
        "A barrier or collective of JAX timed out: not every process reached it.",
        phrases=("Barrier timed out", "Termination timeout for", "Shutdown barrier has failed"),
        unless="RegisterTask|Wait_for_all_tasks_to_register|PjRT_Client_Connect",
        weight=Weight.SYMPTOM,
        confidence="likely",
        variant="xla",
    ),
    Rule(
        "xla-wait",
        "XLA keeps waiting for devices that have not reached a collective.",
        phrases=("and may be stuck",),
        pattern="This thread has been waiting",
        weight=Weight.HINT,
        confidence="likely",
        variant="xla",
        survived_by=Milestone.PROGRESS,
    ),
    Rule(
        "hccl",
        "A collective of HCCL timed out. The ranks that report it waited for one that was slow, stuck or "
        "gone.",
        phrases=("EI0002", "Notify register times out", "dispatch timeout"),
        pattern=r"\bEI0002|Notify|seq_num \d+ dispatch",
        weight=Weight.SYMPTOM,
        variant="hccl",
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
        ),
        pattern="watchdog|heartbeat|timeout|dump",
        weight=Weight.SYMPTOM,
        confidence="likely",
    ),
    Rule(
        "backend-timeout",
        "A collective timed out: a rank was frozen or cut off, or no data moved.",
        phrases=("rankup: timed out after",),
        unless="did not (?:call|join)",
        blames=r"ranks? ([\d,\s-]+) did not answer",
        weight=Weight.SYMPTOM,
    ),
    Rule(
        "watchdog-teardown",
        "PyTorch's watchdog ended the job after a timeout or an error; the line with the reason is missing.",
        phrases=(
            "detected by watchdog at work",
            "CCL operations have failed or timed out",
            "To avoid data inconsistency, we are taking",
        ),
        weight=Weight.VAGUE,
        confidence="possible",
    ),
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    now = f" (now {facts.timeout_s} s)" if facts.timeout_s else ""
    patience = workaround(
        f"If one rank is only slow, as when it saves or compiles, raise {facts.timeout_setting}{now}.",
        cost="a real hang is noticed later",
    )
    if facts.named_timeout:
        yield patience
    if facts.says("finish the model loading"):
        yield fix("Some ranks were slow to read the weights. Put those on each node's own disk.")
    is_first = facts.in_first_collective
    if is_first:
        yield from start_up_tests(facts)
    if facts.variant == "nccl2":
        yield confirm(
            "This PyTorch does not log which collective it was, but each rank that timed out has dumped its "
            "Flight Recorder (TORCH_FR_DUMP_TEMP_FILE moves the files). Gather them from every node.",
            command="rankup explain ~/.cache/torch/comm_lib_trace_rank_*",
        )
    elif facts.variant == "deepep":
        yield fix(
            "Look in all nodes' logs for a rank that died or ran out of memory. If it never works between "
            "nodes, check NVSHMEM's set-up: IBGDA, NVSHMEM_HCA_LIST and NVSHMEM_IB_GID_INDEX."
        )
        yield fix(
            "A rank that compiles kernels is too late for DeepEP. Compile them before the job: in SGLang, "
            "with python -m sglang.compile_deep_gemm."
        )
    yield from without_custom_kernels(facts)
    if facts.variant == "serving" or facts.serves:
        yield fix("Look in every worker's log for one that failed, ran out of memory or was still compiling.")
    else:
        yield fix(
            "Have every rank make the same calls: saving, evaluating and logging often hold collectives, so "
            "they cannot be under 'if rank == 0', and all ranks need as many batches. Do long work on one "
            "rank, such as preparing data, before the job."
        )
    if not facts.named_timeout:
        yield patience
    if facts.at_start and not is_first and facts.variant != "hccl":
        yield from start_up_tests(facts)[:1]  # for all that the log says, no step was made
    yield confirm(
        "The ranks that report a timeout only waited. Rerun under rankup to see which rank they waited for.",
        command="rankup run -- <the job's command>",
    )
    if facts.backend in ("", "nccl") and not (facts.variant or facts.serves):
        # Every release reads these names. The newest prefer TORCH_FR_*, and dump without being asked.
        yield confirm(
            "Have PyTorch dump its Flight Recorder, and give the dumps to 'rankup explain'.",
            TORCH_NCCL_TRACE_BUFFER_SIZE="2000",
            TORCH_NCCL_DUMP_ON_TIMEOUT="1",
        )


CAUSE = Cause(
    id=CauseId.COLLECTIVE_TIMEOUT,
    title="A collective timed out",
    about="Some ranks waited in a collective until the timeout, and the log does not say why. A rank was "
    "slow, stuck or dead, took another path through the code, or the network dropped the traffic.",
    advise=_advise,
    rules=_RULES,
    examples=(
        "[rank2]:[E ProcessGroupNCCL.cpp:616] [Rank 2] Watchdog caught collective operation timeout: "
        "WorkNCCL(SeqNum=812, OpType=ALLREDUCE, NumelIn=64, NumelOut=64, Timeout(ms)=600000) ran for 600031 "
        "milliseconds before timing out.",
        "[rank2]:[E301 10:00:00.244730460 WorkNCCL.cpp:379] [TC][rank=2][name=0] Operation timed out after "
        "600012 ms",
        "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:81] Timed out waiting 1800000ms for send "
        "operation to complete",
    ),
    is_symptom=True,
)
