"""The rankup backend beside Gloo and Open MPI: `python -m benchmarks.backend [SCENARIO]...`

Each scenario starts one set of ranks, which holds a group of every contender. At each size the contenders
take turns at short batches of calls, so that a slow spell of the machine hits them all. A figure is the
median batch, by its slowest rank. MPI needs mpi4py, and is that of the `mpirun` on the path:
Open MPI or MPICH. Two hosts need root, for namespaces.
"""

import argparse
import functools
import importlib.util
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import psutil

from rankup.bench.plan import COLLECTIVES, Plan
from tests.support.hosts import Network, why_no_namespaces
from tests.support.processes import free_port

KIB, MIB = 1024, 1024 * 1024
ALL_SIZES = (8, 512, 4 * KIB, 32 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB, 16 * MIB, 64 * MIB)
FEW_SIZES = (128, 64 * KIB, MIB, 16 * MIB)
MESSAGES = ("sendrecv", "ping-pong")
OTHERS = [name for name in COLLECTIVES[1:] if name not in MESSAGES]
# Name: ranks, hosts, what is measured, sizes.
SCENARIOS = {
    "one-host": (2, 1, ("all_reduce",), ALL_SIZES),
    "two-hosts": (2, 2, ("all_reduce",), ALL_SIZES),
    "four-ranks": (4, 1, ("all_reduce",), ALL_SIZES),
    "eight-ranks": (8, 1, ("all_reduce",), ALL_SIZES),
    "two-by-two": (4, 2, ("all_reduce",), FEW_SIZES),
    "bfloat16": (2, 1, ("bfloat16",), ALL_SIZES[4:]),
    "messages": (2, 1, MESSAGES, ALL_SIZES),
    "messages-two-hosts": (2, 2, MESSAGES, ALL_SIZES),
    "others": (2, 1, OTHERS, FEW_SIZES),
    "others-two-hosts": (2, 2, OTHERS, FEW_SIZES),
    "others-four-ranks": (4, 1, OTHERS, FEW_SIZES),
    "busy": (2, 1, ("busy",), (KIB, 25 * MIB)),
    "ddp": (2, 1, ("ddp",), ()),
}
# A DDP step whose gradients are not reduced at all, which no backend can beat.
SILENT = "no all-reduce"
MPI_ON_ONE_HOST = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_btl": "self,vader",
    "HYDRA_IFACE": "lo",
    "FI_TCP_IFACE": "lo",
    "UCX_TLS": "self,sm",
}
BATCHES = 15
BATCH_SECONDS = 0.01


def compare(calls, batches=BATCHES):
    """Microseconds for each of `calls`, a dict by contender."""
    import torch
    import torch.distributed as dist

    def batch(call, repeats):
        dist.barrier()
        call()  # The ranks leave a barrier at different times.
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        slowest = torch.tensor((time.perf_counter() - start) / repeats)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        return slowest.item()

    repeats = {name: 1 + int(BATCH_SECONDS / batch(call, 2)) for name, call in calls.items()}
    turns = [{name: batch(call, repeats[name]) for name, call in calls.items()} for _ in range(batches)]
    return {name: statistics.median(turn[name] for turn in turns) * 1e6 for name in calls}


def collective_calls(collective, size, groups, mpi):
    import torch

    from rankup.bench.cases import Case

    plan = Plan(collective, smallest=size, largest=size)
    (count,) = plan.counts(groups["rankup"].size())
    cases = {name: Case(plan, count, torch.device("cpu"), group) for name, group in groups.items()}
    for name, case in cases.items():
        case.call()
        assert case.count_wrong(0) == 0, f"{name} gave wrong values"
    calls = {name: case.call for name, case in cases.items()}
    if mpi:
        array = torch.ones(count).numpy()
        calls["MPI"] = lambda: mpi.COMM_WORLD.Allreduce(mpi.IN_PLACE, array)
    return calls


def ping_pong_calls(size, groups):
    """A blocking send, and its answer."""
    import torch
    import torch.distributed as dist

    tensor, rank = torch.ones(size // 4), dist.get_rank()

    def round_trip(group):
        for call in (dist.send, dist.recv) if rank == 0 else (dist.recv, dist.send):
            call(tensor, 1 - rank, group)

    return {name: functools.partial(round_trip, group) for name, group in groups.items()}


def bfloat16_calls(size, group):
    import torch
    import torch.distributed as dist

    memory = torch.zeros(size // 4)  # The same for both, since its place in the caches matters.
    tensors = [memory, memory.view(torch.bfloat16)]
    return {tensor.dtype: functools.partial(dist.all_reduce, tensor, group=group) for tensor in tensors}


def busy_calls(size, groups):
    """An asynchronous all-reduce that is waited for, and one beside a main thread that computes in Python."""
    import torch
    import torch.distributed as dist

    tensor = torch.zeros(size // 4)

    def call(group, busy):
        work = dist.all_reduce(tensor, group=group, async_op=True)
        while busy and not work.is_completed():
            sum(number for number in range(2000))
        work.wait()

    return {
        (name, busy): functools.partial(call, group, busy)
        for name, group in groups.items()
        for busy in (0, 1)
    }


def stream_call(size):
    """The bytes that an all-reduce of 2 ranks moves, one way and then back, over a bare TCP connection."""
    import torch.distributed as dist

    with (
        socket.create_server((os.environ["MASTER_ADDR"], 0))
        if dist.get_rank() == 0
        else nullcontext() as server
    ):
        address = [server and server.getsockname()]
        dist.broadcast_object_list(address)
        stream = server.accept()[0] if server else socket.create_connection(address[0])
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    data = bytearray(size)
    steps = [lambda: stream.sendall(data), lambda: stream.recv_into(data, size, socket.MSG_WAITALL)]
    return lambda: [step() for step in (steps if server else steps[::-1])]


def ddp_calls(groups):
    """A step of SGD on a 25.2M-parameter MLP, with 32 samples a rank."""
    import torch
    from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

    def stepper(group, hook=None):
        layers = [layer for _ in range(6) for layer in (torch.nn.Linear(2048, 2048), torch.nn.ReLU())]
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers), process_group=group)
        if hook:
            model.register_comm_hook(None, hook)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        samples = torch.randn(32, 2048)

        def step():
            optimizer.zero_grad()
            model(samples).square().mean().backward()
            optimizer.step()

        return step

    steps = {name: stepper(group) for name, group in groups.items()}
    return {**steps, SILENT: stepper(groups["rankup"], noop_hook)}


def figure(microseconds):
    return f"{microseconds:,.{int(microseconds < 100)}f}"


def run_rank(scenario):
    import torch.distributed as dist

    mpi = None
    if "RANK" not in os.environ:
        from mpi4py import MPI as mpi

        os.environ["RANK"] = str(mpi.COMM_WORLD.rank)
    dist.init_process_group("rankup")
    groups = {"rankup": dist.group.WORLD, "Gloo": dist.new_group(backend="gloo")}

    def show(*cells):
        if dist.get_rank() == 0:
            print("|", " | ".join(cells), "|", flush=True)

    def row(what, size, calls):
        # Telling a tenth from the noise takes more batches.
        ours, *theirs = compare(calls, 4 * BATCHES if what in ("bfloat16", *MESSAGES) else BATCHES).values()
        show(what, size, f"{figure(ours)}", *(f"{figure(us)} | {us / ours:.2f}" for us in theirs))

    peers = {
        "one-host": ["Gloo", "{0} {1[0]}.{1[1]}".format(*mpi.get_vendor())] if mpi else ["Gloo"],
        "two-hosts": ["Gloo", "TCP stream"],
        "bfloat16": ["bfloat16"],
        "busy": [name + load for name in groups for load in ("", " beside Python")][1:],
        "ddp": ["Gloo", SILENT],
    }.get(scenario, ["Gloo"])
    show(scenario, "Bytes", "rankup, µs", *(f"{peer}, µs | {peer} / rankup" for peer in peers))
    show("---", *["---:"] * (2 + 2 * len(peers)))
    _, _, subjects, sizes = SCENARIOS[scenario]
    for subject in subjects:
        if subject == "ddp":
            row("DDP step", "96 Mi", ddp_calls(groups))
        for size in sizes:
            label = f"{size // MIB} Mi" if size >= MIB else f"{size // KIB} Ki" if size >= KIB else str(size)
            if subject == "ping-pong":
                calls = ping_pong_calls(size, groups)
            elif subject == "bfloat16":
                calls = bfloat16_calls(size, groups["rankup"])
            elif subject == "busy":
                calls = busy_calls(size, groups)
            else:
                calls = collective_calls(subject, size, groups, mpi)
            if "TCP stream" in peers:
                calls["TCP stream"] = stream_call(size)
            row(subject, label, calls)
    dist.destroy_process_group()


def run_scenario(scenario):
    ranks, host_count, _, _ = SCENARIOS[scenario]
    if host_count > 1 and why_no_namespaces():
        print(f"{scenario}: not measured: {why_no_namespaces()}")
        return
    command = [sys.executable, "-m", __spec__.name, "--rank-of", scenario]
    env = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    env = {**os.environ, **env, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    if scenario == "one-host" and shutil.which("mpirun") and importlib.util.find_spec("mpi4py"):
        mpirun = ["mpirun", "--bind-to", "none", "-n", str(ranks)]
        subprocess.run([*mpirun, *command], env={**env, **MPI_ON_ONE_HOST}, check=True)
        return
    with tempfile.TemporaryDirectory() as directory:
        network = Network(host_count, Path(directory)) if host_count > 1 else None
        commands = [command] * ranks
        if network:
            env.update(MASTER_ADDR=network.hosts[0].address, GLOO_SOCKET_IFNAME="eth0")
            commands = [network.hosts[rank * host_count // ranks].command(*command) for rank in range(ranks)]
        processes = [
            subprocess.Popen(each, env={**env, "RANK": str(rank)}) for rank, each in enumerate(commands)
        ]
        try:
            if any(process.wait() for process in processes):
                sys.exit(f"{scenario} failed")
        finally:
            for process in processes:
                process.kill()
            if network:
                network.close()


def processor_seconds():
    """So far: in all, for the hypervisor, and for other programs than this one."""
    machine = psutil.cpu_times()
    busy = sum(machine) - machine.idle - machine.iowait - machine.steal
    return sum(machine), machine.steal, busy - sum(os.times()[:4])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=", ".join(SCENARIOS))
    parser.add_argument("--rank-of", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rank_of:
        run_rank(args.rank_of)
        return
    if unknown := set(args.scenarios) - SCENARIOS.keys():
        parser.error(f"no such scenario: {', '.join(sorted(unknown))}")
    for scenario in args.scenarios or SCENARIOS:
        before = processor_seconds()
        run_scenario(scenario)
        whole, stolen, others = (now - then for now, then in zip(processor_seconds(), before, strict=True))
        shares = f"the hypervisor took {stolen / whole:.0%} and other programs {max(others, 0) / whole:.0%}"
        print(f"\nOf the processors' time, {shares}.\n", flush=True)


if __name__ == "__main__":
    main()
