"""The rankup backend beside Gloo and MPI: `python -m benchmarks.backend [SCENARIO]...`

Each scenario starts one set of ranks, which holds a group of every contender. At each size the contenders
take turns at short batches of calls, so that a slow spell of the machine hits them all. A figure is the
median batch, by its slowest rank. `targets` stands for the scenarios that the backend's targets rest on.

MPI needs mpi4py. A scenario with MPI runs once with the `mpirun` on the path, and once with that of
`make mpich`. Two hosts need root, for namespaces.
"""

import argparse
import functools
import importlib.util
import json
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
    "small": (2, 1, (*OTHERS, "barrier", "ping-pong"), (128,)),
    "small-two-hosts": (2, 2, (*OTHERS, "barrier", "ping-pong"), (128,)),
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
    "ddp": (2, 1, ("ddp",), (96 * MIB,)),
}
FOR_TARGETS = ("one-host", "small", "messages", "two-hosts", "small-two-hosts", "messages-two-hosts")
WITH_MPI = ("one-host", "messages")
WITH_FLOOR = (*WITH_MPI, "small")
# A process group that does nothing, called through torch in the same way.
FLOOR = "floor"
MPICH = Path(".cache/mpich").absolute()
# A DDP step whose gradients are not reduced at all, which no backend can beat.
SILENT = "no all-reduce"
STREAM = "TCP stream"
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


def spread(rank, ranks):
    """Move to a core of our own, unbound. Ranks that wake each other tend to end up on one core for some
    milliseconds, which the next contender would inherit.
    """
    cores = sorted(os.sched_getaffinity(0))
    if ranks <= len(cores):
        os.sched_setaffinity(0, [cores[rank]])
        os.sched_setaffinity(0, cores)


def compare(calls, batches=BATCHES):
    """Microseconds for each of `calls`, a dict by contender."""
    import torch
    import torch.distributed as dist

    def batch(call, repeats):
        dist.barrier()
        spread(dist.get_rank(), dist.get_world_size())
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


def new_floor_group():
    import torch
    import torch.distributed as dist
    from torch._C._distributed_c10d import Backend

    from rankup.backend.torch_versions import has_python_backends

    class Ended(dist.Work):
        def wait(self, timeout=None):
            return True

    class Floor(Backend if has_python_backends(torch.__version__) else dist.ProcessGroup):
        supports_splitting = supports_coalescing = supports_time_estimate = supports_shrinking = False
        supports_reconfigure = supports_window = False

        def nothing(self, *arguments, opts=None):
            return ended

        allreduce = broadcast = reduce = gather = scatter = barrier = send = recv = nothing
        all_gather_single = reduce_scatter_single = all_to_all_single = nothing
        _allgather_base = _reduce_scatter_base = alltoall_base = nothing

        def getBackendName(self):
            return FLOOR

    ended = Ended()
    dist.Backend.register_backend(
        FLOOR, lambda store, rank, size, timeout: Floor(rank, size), devices=["cpu"]
    )
    return dist.new_group(backend=FLOOR)


def collective_calls(collective, size, groups, mpi=None):
    import torch

    from rankup.bench.cases import Case

    plan = Plan(collective, smallest=size, largest=size)
    (count,) = plan.counts(groups["rankup"].size())
    cases = {name: Case(plan, count, torch.device("cpu"), group) for name, group in groups.items()}
    if mpi:
        case = cases[mpi.name] = Case(plan, count, torch.device("cpu"))
        world, source, result = mpi.COMM_WORLD, case.input.numpy(), case.output.numpy()
        peer = 1 - world.rank
        case.call = {
            "all_reduce": lambda: world.Allreduce(mpi.IN_PLACE, source),
            "sendrecv": lambda: world.Sendrecv(source, peer, 0, result, peer),
        }[collective]
    for name, case in cases.items():
        for round_ in range(2):  # A repeated call takes another way than the first.
            case.fill(round_)
            case.call()
            assert name == FLOOR or case.count_wrong(round_) == 0, f"{name} gave wrong values"
    return {name: case.call for name, case in cases.items()}


def ping_pong_calls(size, groups, mpi=None):
    """A blocking send, and its answer."""
    import torch
    import torch.distributed as dist

    values, rank = torch.arange(size // 4.0), dist.get_rank()
    tensor = values.clone()

    def round_trip(name, send, recv):
        first, second = (send, recv) if rank == 0 else (recv, send)
        tensor.copy_(values * (1 - rank))
        first()
        tensor.mul_(2 * rank)
        second()
        assert name == FLOOR or tensor.equal(2 * values), f"{name} gave wrong values"
        return lambda: (first(), second())

    ways = {
        name: [functools.partial(call, tensor, 1 - rank, group) for call in (dist.send, dist.recv)]
        for name, group in groups.items()
    }
    if mpi:
        world = mpi.COMM_WORLD
        ways[mpi.name] = [
            functools.partial(call, tensor.numpy(), 1 - rank) for call in (world.Send, world.Recv)
        ]
    return {name: round_trip(name, *way) for name, way in ways.items()}


def small_calls(subject, size, groups):
    """A call beside an all-reduce of the same size, both on rankup."""
    import torch.distributed as dist

    if subject == "ping-pong":
        calls = ping_pong_calls(size, groups)
    elif subject == "barrier":
        calls = {name: functools.partial(dist.barrier, group) for name, group in groups.items()}
    else:
        calls = collective_calls(subject, size, groups)
    return {
        **calls,
        "all-reduce": collective_calls("all_reduce", size, {"rankup": groups["rankup"]})["rankup"],
    }


def bfloat16_calls(size, group):
    import torch
    import torch.distributed as dist

    memory = torch.zeros(size // 4)  # The same for both, since its place in the caches matters.
    tensors = {"rankup": memory, "bfloat16": memory.view(torch.bfloat16)}
    return {name: functools.partial(dist.all_reduce, tensor, group=group) for name, tensor in tensors.items()}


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
        name + load: functools.partial(call, group, busy)
        for name, group in groups.items()
        for busy, load in enumerate(("", " beside Python"))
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


def bytes_of(size):
    return f"{size // MIB} Mi" if size >= MIB else f"{size // KIB} Ki" if size >= KIB else str(size)


def show(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def calls_of(scenario, subject, size, groups, mpi):
    if scenario.startswith("small"):
        return small_calls(subject, size, groups)
    if subject == "ddp":
        return ddp_calls(groups)
    if subject == "ping-pong":
        return ping_pong_calls(size, groups, mpi)
    if subject == "bfloat16":
        return bfloat16_calls(size, groups["rankup"])
    if subject == "busy":
        return busy_calls(size, groups)
    calls = collective_calls(subject, size, groups, mpi)
    return {**calls, STREAM: stream_call(size)} if scenario == "two-hosts" else calls


def run_rank(scenario, chosen_sizes, results):
    import torch.distributed as dist

    mpi = None
    if "RANK" not in os.environ:
        from mpi4py import MPI as mpi

        mpi.name = "{0} {1[0]}.{1[1]}".format(*mpi.get_vendor())
        os.environ["RANK"] = str(mpi.COMM_WORLD.rank)
    dist.init_process_group("rankup")
    groups = {"rankup": dist.group.WORLD}
    if not scenario.startswith("small"):
        groups["Gloo"] = dist.new_group(backend="gloo")
    if scenario in WITH_FLOOR:
        groups[FLOOR] = new_floor_group()

    _, _, subjects, sizes = SCENARIOS[scenario]
    cells = [(subject, size) for subject in subjects for size in chosen_sizes or sizes]
    if scenario.startswith("small"):
        cells[-1] = "ping-pong", 8
    for subject, size in cells:
        # Telling a tenth from the noise takes more batches.
        batches = 2 * BATCHES if subject in ("bfloat16", *MESSAGES) else BATCHES
        times = compare(calls_of(scenario, subject, size, groups, mpi), batches)
        if dist.get_rank():
            continue
        with open(results, "a") as file:
            print(json.dumps([scenario, subject, size, times]), file=file)
        ours = times.pop("rankup")
        if (subject, size) == cells[0]:
            show(scenario, "Bytes", "rankup, µs", *(f"{peer}, µs | {peer} / rankup" for peer in times))
            show("---", *["---:"] * (2 + 2 * len(times)))
        show(
            subject,
            bytes_of(size),
            figure(ours),
            *(f"{figure(us)} | {us / ours:.2f}" for us in times.values()),
        )
    dist.destroy_process_group()


def mpi_launchers():
    """Each with the environment that makes mpi4py load its library."""
    found = [("mpirun", {})] if shutil.which("mpirun") else []
    if MPICH.exists():
        found.append((MPICH / "bin/mpirun", {"MPI4PY_LIBMPI": str(MPICH / "lib/libmpi.so")}))
    return found if importlib.util.find_spec("mpi4py") else []


def run_scenario(scenario, arguments):
    ranks, host_count, _, _ = SCENARIOS[scenario]
    if host_count > 1 and why_no_namespaces():
        print(f"{scenario}: not measured: {why_no_namespaces()}")
        return
    command = [sys.executable, "-m", __spec__.name, "--rank-of", scenario, *arguments]
    env = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    env = {**os.environ, **env, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    if scenario in WITH_MPI and mpi_launchers():
        for mpirun, library in mpi_launchers():
            own = {**MPI_ON_ONE_HOST, **library, "MASTER_PORT": str(free_port())}
            subprocess.run(
                [mpirun, "--bind-to", "none", "-n", str(ranks), *command], env=env | own, check=True
            )
            print()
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
            print()
        finally:
            for process in processes:
                process.kill()
            if network:
                network.close()


def show_targets(rows):
    """The worst cell of each target that `rows` cover."""

    def figures(scenarios, subjects, peer, smallest=0, largest=ALL_SIZES[-1]):
        return [
            (times["rankup"], time, f"{scenario}, {subject}, {bytes_of(size)}B, {name}")
            for scenario, subject, size, times in rows
            if scenario in scenarios.split() and subject in subjects and smallest <= size <= largest
            for name, time in times.items()
            if peer in name
        ]

    def above(*cells):
        return [(ours - theirs, where) for ours, theirs, where in figures(*cells)]

    def time_over(*cells):
        return [(ours / theirs, where) for ours, theirs, where in figures(*cells)]

    def speed_over(*cells):
        return [(theirs / ours, where) for ours, theirs, where in figures(*cells)]

    summing, trip, exchange, others = ["all_reduce"], ["ping-pong"], ["sendrecv"], [*OTHERS, "barrier"]
    at_most = [
        ("All-reduce to 4 KiB, µs above the floor", 3, above("one-host", summing, FLOOR, 0, 4 * KIB)),
        ("Round trip of 8 B, time over all-reduce's", 4, time_over("small", trip, "all-reduce")),
        ("Others at 128 B, time over all-reduce's", 2, time_over("small", others, "all-reduce")),
        ("The same across hosts", 2, time_over("small-two-hosts", others, "all-reduce")),
    ]
    at_least = [
        ("All-reduce from 32 KiB, speed over MPI's", 1, speed_over("one-host", summing, "MPI", 32 * KIB)),
        ("All-reduce across hosts, speed over a stream's", 0.75, speed_over("two-hosts", summing, STREAM)),
        ("Messages to 1 MiB, speed over Gloo's", 2, speed_over("messages", MESSAGES, "Gloo", 0, MIB)),
        ("The same across hosts", 2, speed_over("messages-two-hosts", MESSAGES, "Gloo", 0, MIB)),
        ("Round trip from 256 KiB, speed over MPI's", 1, speed_over("messages", trip, "MPI", 256 * KIB)),
        ("Exchange from 256 KiB, speed over MPI's", 1, speed_over("messages", exchange, "MPI", 256 * KIB)),
    ]
    lines = []
    for bound, worst_of, targets in (("at most", max, at_most), ("at least", min, at_least)):
        for what, limit, values in targets:
            if values:
                worst, where = worst_of(values)
                met = "yes" if worst_of(worst, limit) == limit else "NO"
                lines.append((what, f"{bound} {limit}", f"{worst:.2f}", met, where))
    if lines:
        for line in (("Target", "Limit", "Worst", "Met", "Where"), ["---"] * 5, *lines):
            show(*line)


def processor_seconds():
    """So far: in all, for the hypervisor, and for other programs than this one."""
    machine = psutil.cpu_times()
    busy = sum(machine) - machine.idle - machine.iowait - machine.steal
    return sum(machine), machine.steal, busy - sum(os.times()[:4])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=", ".join(["targets", *SCENARIOS]))
    parser.add_argument(
        "--sizes", nargs="+", type=int, default=[], metavar="BYTES", help="in place of its own"
    )
    parser.add_argument("--rank-of", help=argparse.SUPPRESS)
    parser.add_argument("--results", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rank_of:
        run_rank(args.rank_of, args.sizes, args.results)
        return
    scenarios = [each for name in args.scenarios for each in (FOR_TARGETS if name == "targets" else [name])]
    if unknown := set(scenarios) - SCENARIOS.keys():
        parser.error(f"no such scenario: {', '.join(sorted(unknown))}")
    with tempfile.NamedTemporaryFile("r") as results:
        sizes = ["--sizes", *map(str, args.sizes)] if args.sizes else []
        for scenario in scenarios or SCENARIOS:
            before = processor_seconds()
            run_scenario(scenario, ["--results", results.name, *sizes])
            whole, stolen, others = (
                now - then for now, then in zip(processor_seconds(), before, strict=True)
            )
            shares = (
                f"the hypervisor took {stolen / whole:.0%} and other programs {max(others, 0) / whole:.0%}"
            )
            print(f"Of the processors' time, {shares}.\n", flush=True)
        show_targets([json.loads(line) for line in results])


if __name__ == "__main__":
    main()
