"""Made-up reports that fill every field, at any size."""

from dataclasses import fields, is_dataclass, replace

from rankup.report import (
    Attempt,
    Check,
    Evidence,
    Finding,
    Host,
    Link,
    Measurement,
    Noise,
    Period,
    Rank,
    Remedy,
    Report,
    Route,
    Speed,
    Stack,
    Waiting,
)

TRACEBACK = """\
Traceback (most recent call last):
  File "/home/someone/project/train.py", line 41, in <module>
    loss.backward()
RuntimeError: NCCL error: unhandled system error"""

CONTROLS = "\x1b[2J\x1b]0;title\x07\x9b31m\r\x08\x00\x7f\u202e\u2066\u200b\u2028\udcff"
MARKUP = (
    "</pre></title></svg>\"'><script>document.title=1</script><img src=x> &amp; {{ 7*7 }} [bold]x[/] "
    "![a](b) **c** _d_ ~~e~~ `f ``g`` | \\| $h$ @i #1 http://localhost/j"
    "\n```\n# k\n- l\n1. m\n===\n    n\n> o"
)


def sweep(backends=("gloo", "rankup")):
    def measure(backend, size, speed):
        time = 300 / speed**2 + size / (900 * speed)
        return Measurement(backend, "all_reduce", size, time, *[size / time / 1e3] * 2, size // 4, wrong=0)

    sizes = [8 * 4**power for power in range(13)]
    return tuple(measure(name, size, 1 + 3 * i) for i, name in enumerate(backends) for size in sizes)


def broken_job(hosts=2, per_host=1, command="run"):
    """A ring in which nobody can connect to the first rank of the middle host."""
    names = [f"gpu-{number:03}" for number in range(hosts)]
    world, bad_host = hosts * per_host, names[hosts // 2]
    bad = hosts // 2 * per_host
    finding = Finding(
        "peer-unreachable",
        "certain",
        f"Nothing can connect to {bad_host} on the ports that NCCL picks, so `all_reduce` never starts.",
        ranks=(bad,),
        hosts=(bad_host,),
        evidence=(
            Evidence(
                "job.log",
                61,
                f"{names[0]}:71:90 [0] misc/socket.cc:480 NCCL WARN Connect to 10.3.0.9<40123> failed",
                before=(f"{names[0]}:71:90 [0] NCCL INFO Using network Socket",),
                after=(f"{names[0]}:71:90 [0] NCCL INFO transport/net.cc:304 -> 2",),
            ),
        ),
        remedies=(
            Remedy(
                "Open the ports between the hosts.", kind="fix", command="sysctl net.ipv4.ip_local_port_range"
            ),
            Remedy(
                "Use the other network.", {"NCCL_SOCKET_IFNAME": "=eth1"}, True, cost="half the bandwidth."
            ),
        ),
        traceback=TRACEBACK,
    )
    ring = [(rank, (rank + 1) % world) for rank in range(world)]
    others = tuple(rank for rank in range(world) if rank != bad)
    return Report(
        command,
        "failed",
        findings=(finding,),
        warnings=(Finding("shm-exhausted", "likely", "/dev/shm has only 64 MiB.", hosts=(names[0],)),),
        noise=(
            Noise(Evidence("job.log", 3, "NET/Plugin : No plugin found"), "The plugin is optional.", world),
        ),
        facts={"world size": str(world), "run folder": "/home/someone/.local/state/rankup/runs/20260101"},
        hosts=tuple(
            Host(
                name,
                {
                    "NCCL": "2.21.5" if name == bad_host else "2.27.3",
                    "interfaces": f"eth0 10.3.{index // 250}.{index % 250 + 1}/16",
                    "topology": "      GPU0  GPU1\nGPU0  X     NV4\nGPU1  NV4   X",
                    "NCCL_IB_DISABLE": "1",
                },
            )
            for index, name in enumerate(names)
        ),
        ranks=tuple(
            Rank(rank, names[rank // per_host], *(("init", 2) if rank == bad else ("all_reduce #1", 3)))
            for rank in range(world)
        ),
        links=tuple(
            Link(a, b, "P2P/IPC" if a // per_host == b // per_host else "NET/Socket", b == bad)
            for a, b in ring
        ),
        routes=tuple(
            Route(a, b, "failed", "timed out") if b == bad_host else Route(a, b, "ok")
            for i, a in enumerate(names)
            for j, b in enumerate(names)
            if a != b and (hosts <= 128 or abs(i - j) == 1)
        ),
        stacks=(
            Stack(others, ("train.py:60 in <module>", "train.py:41 in step")),
            Stack((bad,), ("train.py:58 in <module>", "train.py:12 in connect")),
        ),
        checks=(
            *(Check("descriptors", "ok", "the limit is 65536", (name,)) for name in names),
            Check("/dev/shm", "warning", "64 MiB free", (names[0],)),
            Check("network", "failed", "one host accepts no connection"),
            Check("RDMA", "not checked", "no device"),
        ),
        measurements=sweep(),
        speeds=speeds(names, min(per_host, 8), bad_host),
        exclude=(bad_host,),
    )


def speeds(names, gpus, weak):
    """The `weak` host's last GPU and its links are at half speed."""

    def speed(kind, hosts, peers, slow, *numbers):
        return Speed(kind, hosts, peers * (0.48 if slow else 0.99), peers, slow, numbers)

    pairs = [(a, b) for i, a in enumerate(names) for b in names[i + 1 : i + 8]]
    return (
        *(speed("cpu", (name,), 80, False) for name in names),
        *(
            speed("gpu", (name,), 4e5, (name, n) == (weak, gpus - 1), n)
            for name in names
            for n in range(gpus)
        ),
        *(speed("link", pair, 45, weak in pair, 0, 0) for pair in pairs),
    )


def long_job(world=8, attempts=3, hours=9.0):
    """Every attempt stalls once and all but the last fail. The middle rank is slow in the second half."""
    total, slow = hours * 3600, world // 2
    span, slice_ = total / attempts, total / 120

    def attempt(index):
        start = index * span
        entry = Attempt(index + 1, start, span * 0.95, stalls=(Period(start + span / 2, span / 10),))
        if index == attempts - 1:
            return replace(entry, seconds=span)
        summary, decision = "Rank 1 on gpu-000 died of SIGSEGV.", "Restarting, as a crash may pass."
        return replace(entry, cause="process-crashed", summary=summary, decision=decision, lost_seconds=41.0)

    def share(rank, index):
        return 0.02 if rank == slow and index >= 60 else 0.33 if index >= 60 else (rank * index % 7 + 7) / 100

    return Report(
        "run",
        "ok",
        warnings=(Finding("slow-rank", "likely", f"Rank {slow} keeps the others waiting.", (slow,)),),
        attempts=tuple(map(attempt, range(attempts))),
        waiting=tuple(
            Waiting(index * slice_, slice_, tuple(share(rank, index) for rank in range(world)))
            for index in range(120)
        ),
    )


def with_text(value, text):
    """`value` with `text` added to every string that may hold anything."""
    if isinstance(value, str):
        return value + text
    if isinstance(value, tuple):
        return tuple(with_text(item, text) for item in value)
    if isinstance(value, dict):
        return {key + text: item + text for key, item in value.items()}
    if is_dataclass(value):
        fixed = {"status", "confidence", "kind", "outcome", "command" if isinstance(value, Report) else ""}
        names = [field.name for field in fields(value) if field.name not in fixed]
        return replace(value, **{name: with_text(getattr(value, name), text) for name in names})
    return value


def has_control_characters(text):
    return not text.replace("\n", "").isprintable()
