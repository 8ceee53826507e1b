"""Pieces of logs, written for these tests in the formats of the programs that print them."""

from rankup.postmortem import explain_text

STEPS = "step 10 loss 2.3012\nstep 20 loss 2.1877\n"
SYSTEM_ERROR = (
    "RuntimeError: NCCL error in: ProcessGroupNCCL.cpp:957, unhandled system error, NCCL version 21.0.3"
)
PACKAGES = "/env/lib/python3.12/site-packages"
ILLEGAL = "RuntimeError: CUDA error: an illegal memory access was encountered"
CLOSED = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.4.0.2]:18200"
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.50 GiB. GPU 1 has 39.39 GiB in all"


def explained(*pieces):
    return explain_text({"job.log": "".join(pieces)})


def nccl(rank, *said, host="gpu1"):
    """NCCL's lines for one rank. Those that are no warning are INFO."""
    prefix = f"{host}:{700 + rank}:{900 + rank} [{rank % 8}] "
    return "".join(f"{prefix}{'' if ' WARN ' in text else 'NCCL INFO '}{text}\n" for text in said)


def bootstrap(rank, interface="eth0:10.4.0.1", host="gpu1", network="Socket"):
    return nccl(
        rank,
        f"Bootstrap : Using {interface}<0>",
        "NET/Plugin : No plugin found (libnccl-net.so), using internal implementation",
        f"Using network {network}",
        host=host,
    )


def comm(rank, size, state, host="gpu1"):
    return nccl(
        rank, f"comm 0x55d1 rank {rank} nranks {size} cudaDev {rank % 8} busId 1000 - {state}", host=host
    )


def start_up(size=4, via="P2P/IPC", channels=2, finished=None):
    """One host's ranks, linked in a ring."""
    ranks = range(size)
    return "".join(
        [
            *(bootstrap(rank) for rank in ranks),
            "NCCL version 2.14.3+cuda11.7\n",
            nccl(0, f"Channel 00/{channels:02} :    " + "   ".join(map(str, ranks))),
            *(nccl(rank, f"Trees [0] -1/-1/-1->{rank}->{rank - 1}") for rank in ranks),
            *(
                nccl(rank, f"Channel 00/0 : {rank}[a0] -> {(rank + 1) % size}[b0] via {via}")
                for rank in ranks
            ),
            *(comm(rank, size, "Init COMPLETE") for rank in (ranks if finished is None else finished)),
        ]
    )


def raised(exception, rank=None, file="/work/train.py"):
    lines = [
        "Traceback (most recent call last):",
        f'  File "{file}", line 41, in main',
        "    step(batch)",
        exception,
    ]
    return "".join(f"{'' if rank is None else f'[rank{rank}]: '}{line}\n" for line in lines)


def inside(path, exception, function="forward"):
    return raised(exception, file=f"{PACKAGES}/{path}").replace("in main", f"in {function}")


def timed_out(rank, number, operation="ALLREDUCE", elements=64, in_group=None):
    local = rank if in_group is None else in_group
    return (
        f"[rank{rank}]:[E301 10:00:00.1 ProcessGroupNCCL.cpp:616] [Rank {local}] "
        f"Watchdog caught collective operation timeout: WorkNCCL(SeqNum={number}, OpType={operation}, "
        f"NumelIn={elements}, NumelOut={elements}, Timeout(ms)=600000) ran for 600031 milliseconds "
        "before timing out.\n"
    )


def torchrun_summary(code, rank=1):
    """torchrun ends the other rank, and names the first to fail."""
    return (
        "W0301 10:00:01.000000 77 torch/distributed/elastic/multiprocessing/api.py:897] "
        "Sending process 80 closing signal SIGTERM\n"
        + raised("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")
        + "Failures:\n[1]:\n  host      : gpu1\n  rank      : 0 (local_rank: 0)\n  exitcode  : -9 (pid: 80)\n"
        "Root Cause (first observed failure):\n[0]:\n  host      : gpu1\n"
        f"  rank      : {rank} (local_rank: {rank})\n  exitcode  : {code} (pid: 81)\n"
    )


def warning(rank, text, host="gpu1"):
    return "\n" + nccl(rank, f"misc/file.cc:100 NCCL WARN {text}", host=host)


def no_answer(rank, peer, host="gpu1"):
    """Status 12, as NCCL 2.27 words it."""
    said = (
        f"NET/IB: Got completion from peer {peer}<39104> with status=12 opcode=0 len=0 vendor err 129 (Recv)"
    )
    return warning(rank, f"{said} hca mlx5_0", host)


def port_event(rank, event, port="mlx5_0:1", host="gpu1"):
    return warning(rank, f"NET/IB : {port} Got non-fatal async event: {event}", host)
