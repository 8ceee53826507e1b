"""Times `rankup explain` beside grep on large logs, and measures its memory.

    python -m benchmarks.explain [--megabytes 1000] [--only NAME] [--runs 2]

Each log is of a 1,024-rank job with one fault in the middle, and is written to a temporary directory.
The `ranks` logs are of 10,000 and 100,000 ranks that start NCCL and then time out, all but one.
The targets: `errors` at most 5 times grep, `varied` at most 10 times, and 100,000 ranks in 15 s.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RANKS = 1024
GREP = ["grep", "-cE", "NCCL WARN|Traceback|Error|Init COMPLETE|Watchdog"]
EXPLAIN = [sys.executable, "-m", "rankup", "explain", "--json"]


def nccl(rank, text):
    return f"gpu{rank // 8:03}:{4000 + rank}:{9000 + rank} [{rank % 8}] {text}\n"


def start_up(rank, size=RANKS, channels=16):
    following = (rank + 1) % size
    via = "via P2P/CUMEM" if following % 8 else "[send] via NET/IB/0/GDRDMA"
    comm = f"comm 0x55{rank:06x} rank {rank} nranks {size} cudaDev {rank % 8} busId 1b000"
    said = [
        f"Bootstrap : Using eth0:10.0.{rank // 2000}.{rank // 8 % 250 + 1}<0>",
        "NET/Plugin: No plugin found (libnccl-net.so)",
        "Using network IB",
        f"{comm} - Init START",
        f"Trees [0] -1/-1/-1->{rank}->{rank - 1}",
        *(f"Channel {channel:02}/0 : {rank}[0] -> {following}[1] {via}" for channel in range(channels)),
        "Connected all rings",
        f"{comm} - Init COMPLETE",
    ]
    return "".join(nccl(rank, f"NCCL INFO {text}") for text in said)


def training(rank, dice):
    step = dice.randrange(10**5)
    if dice.random() < 0.5:
        return f"[rank{rank}]: step {step} | loss {dice.random():.4f} | {dice.randrange(9999)} tokens/s\n"
    buffers = f"sendbuff 0x7f{dice.getrandbits(40):x} recvbuff 0x7f{dice.getrandbits(40):x}"
    return nccl(rank, f"NCCL INFO AllReduce: opCount {step:x} {buffers} count 1048576 datatype 7 op 0")


def noisy(rank, dice):
    """Communicators are made over and over, and one line in a hundred is a harmless warning."""
    roll = dice.random()
    if roll < 0.01:
        return nccl(rank, "transport/net_ib.cc:93 NCCL WARN NET/IB : Got async event : GID table change")
    return start_up(rank) if roll < 0.03 else training(rank, dice)


def warnings(rank, dice):
    event = dice.choice(("GID table change", "client reregistration"))
    line = nccl(rank, f"transport/net_ib.cc:93 NCCL WARN NET/IB : Got async event : {event}")
    return line if dice.random() < 0.9 else training(rank, dice)


def errors(rank, dice):
    peer = f"[10.0.0.{dice.randrange(128)}]:{dice.randrange(65536)}"
    return f"[rank{rank}]: RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer {peer}\n"


def varied(rank, dice):
    """Every line is an error, and thousands differ in more than their numbers."""
    return f"[rank{rank}]: KeyError: '{''.join(dice.choices('ghijklmnopqrstuvwxyz', k=60))}'\n"


LOGS = {"training": training, "noisy": noisy, "warnings": warnings, "errors": errors, "varied": varied}
FAULT = nccl(517, "transport/p2p.cc:204 NCCL WARN Cuda failure 'uncorrectable ECC error encountered'")


def write_log(path, line, size):
    dice = random.Random(0)
    filler = "".join(line(dice.randrange(RANKS), dice) for _ in range(20_000)).encode()
    with path.open("wb") as log:
        log.write("".join(map(start_up, range(RANKS))).encode())
        for end in (size // 2, size):
            while log.tell() < end:
                log.write(filler)
            log.write(FAULT.encode() * (end < size))
        log.flush()
        os.fsync(log.fileno())  # or the disk's work would run beside what is timed


def measure(command, path):
    """Seconds, peak resident megabytes, and the output."""
    began = time.perf_counter()
    with subprocess.Popen([*command, path], stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    return time.perf_counter() - began, usage.ru_maxrss / 1024, output


def timed_out(rank):
    return (
        f"[rank{rank}]:[E301 10:00:00.1 ProcessGroupNCCL.cpp:616] [Rank {rank}] Watchdog caught collective "
        "operation timeout: WorkNCCL(SeqNum=812, OpType=ALLREDUCE, NumelIn=64, NumelOut=64, "
        "Timeout(ms)=600000) ran for 600031 milliseconds before timing out.\n"
    )


def write_hang(path, ranks, silent):
    with path.open("w") as log:
        log.writelines(start_up(rank, ranks, channels=2) for rank in range(ranks))
        log.writelines(timed_out(rank) for rank in range(ranks) if rank != silent)


def compare(name, path, runs, rank_at_fault, cause=None):
    grep, _, _ = min(measure(GREP, path) for _ in range(runs))
    seconds, memory, output = min(measure(EXPLAIN, path) for _ in range(runs))
    found = [each["ranks"] for each in json.loads(output)["findings"] if cause in (None, each["cause"])]
    assert [rank_at_fault] in found, found
    megabytes = path.stat().st_size // 10**6
    print(f"{name:14}{megabytes:6} MB {grep:7.2f} s {seconds:7.2f} s {seconds / grep:6.1f}x {memory:6.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--only", choices=[*LOGS, "ranks", "small"])
    parser.add_argument("--runs", type=int, default=2, help="the quickest counts")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "job.log")
        print(f"{'log':14}{'size':>9} {'grep':>9} {'rankup':>9} {'ratio':>7} {'memory':>9}")
        for name in LOGS:
            for megabytes in (args.megabytes // 10, args.megabytes) if args.only in (None, name) else ():
                write_log(path, LOGS[name], megabytes * 10**6)
                compare(name, path, args.runs if megabytes == args.megabytes else 1, 517, "gpu-fault")
        for ranks in (10_000, 100_000) if args.only in (None, "ranks") else ():
            write_hang(path, ranks, silent=7777)
            compare(f"{ranks:,} ranks", path, 1, 7777)
        if args.only in (None, "small"):
            path.write_text("".join(map(start_up, range(8))) + FAULT)
            median = statistics.median(measure(EXPLAIN, path)[0] for _ in range(9))
            print(f"small log of {path.stat().st_size // 1000} kB: {median:.2f} s")


if __name__ == "__main__":
    main()
