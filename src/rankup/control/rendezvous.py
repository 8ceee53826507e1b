"""Decides whether this is node 0, and returns once the whole cluster is there."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import secrets
import socket
from collections.abc import Callable, Sequence
from dataclasses import replace

from rankup.cause_id import CauseId
from rankup.causes import Facts, advise
from rankup.control import identity
from rankup.control.channel import Channel
from rankup.control.client import YOURSELF, RendezvousClient, knock, spare_ports
from rankup.control.cluster import Cluster, ClusterError
from rankup.control.loop import Loop
from rankup.control.messages import CLUSTER, Hello, Software
from rankup.control.plane import ControlPlane
from rankup.control.port import free_port, listen
from rankup.control.server import RendezvousServer
from rankup.host import interfaces, ports
from rankup.job.nodes import NODE_0
from rankup.job.spec import JobSpec, Node
from rankup.report import Finding, Remedy

_MOST_ADDRESSES = 64


def assemble(spec: JobSpec, say: Callable[[str], None], fix: bool = True) -> Cluster:
    """`meet`, for a caller that blocks."""

    async def form() -> Cluster:
        plane = await meet(spec, say, fix)
        cluster = Cluster(loop, plane, dict(enumerate(plane.nodes)))
        plane.listen(CLUSTER, cluster.hear)
        return cluster

    loop = Loop()
    try:
        return loop.run(form())
    except BaseException:
        loop.close()
        raise


async def meet(
    spec: JobSpec,
    say: Callable[[str], None],
    fix: bool,
    software: Callable[[], Software] | None = None,
    argv: Sequence[str] = (),
) -> ControlPlane:
    """Meet the other nodes, or raise ClusterError. With `fix`, a taken master port is replaced by another.

    With `software`, which says what this node runs, the job takes spares and nodes that come late.
    `argv` is its command, which tells it from the nodes of another job.
    """
    hostname, instance = socket.gethostname(), secrets.token_hex(8)
    if spec.max_nodes == 1:
        return _alone(Hello(hostname, spec, instance), fix)
    own = await asyncio.to_thread(software) if software else Software()
    command = identity.of(argv, spec, hostname)
    hello = Hello(hostname, spec, instance, addresses=own_addresses(), software=own, identity=command)
    client = RendezvousClient(hello, say)
    if spec.spare or spec.node_rank not in (0, None):
        return await client.join()
    is_at_address = await asyncio.to_thread(_is_own_address, spec.master_addr)
    if spec.node_rank is None and not (is_at_address if spec.is_host is None else spec.is_host):
        return await client.join()

    refusal: OSError | None = None
    for port in (spec.master_port, *spare_ports(spec.master_port)):
        try:
            listener = listen(port)
        except OSError as error:
            refusal = refusal or error
            # Several nodes may have the master address, and the first of them is node 0.
            if isinstance(answer := await knock("127.0.0.1", port, hello), Channel):
                return await client.wait_for_others(answer, port)
            continue
        moved = _port_taken(hello, refusal, port if fix else None) if refusal else None
        serving = RendezvousServer(hello, say, moved, fix, software).serve(listener)
        return await (serving if is_at_address else _unless_rival(asyncio.create_task(serving), client))
    assert refusal
    raise ClusterError(_port_taken(hello, refusal, None))


def _alone(hello: Hello, fix: bool) -> ControlPlane:
    spec = hello.spec
    port, findings = spec.master_port, []
    try:
        if port:
            listen(port).close()
    except OSError as error:
        port = free_port()
        findings.append(_port_taken(hello, error, port if fix else None))
        if not fix:
            raise ClusterError(findings[0]) from None
    node = Node(hello.hostname, nproc=spec.nproc, first_local_rank=spec.first_local_rank)
    return ControlPlane(NODE_0, [node], ("127.0.0.1", port), findings=findings)


async def _unless_rival(serving: asyncio.Task[ControlPlane], client: RendezvousClient) -> ControlPlane:
    """Node 0 is not at the master address: it is behind NAT, or `--node-rank` was left out here."""

    async def find_rival() -> tuple[int, Channel] | None:
        while True:
            port, answer = await client.find_node_0()
            if isinstance(answer, Channel):
                return port, answer
            if answer == YOURSELF:
                return None
            await asyncio.sleep(0.25)

    search = asyncio.create_task(find_rival())
    await asyncio.wait([serving, search], return_when=asyncio.FIRST_COMPLETED)
    if not serving.done() and (rival := search.result()):
        serving.cancel()
        return await client.wait_for_others(rival[1], rival[0])
    search.cancel()
    return await serving


def own_addresses() -> tuple[str, ...]:
    """Those on which a backend may listen. Every node gets all nodes' lists, so they must be short."""
    by_interface: dict[str, list[str]] = {}
    with contextlib.suppress(OSError):
        for each in interfaces.read():
            if not (each.ip.is_loopback or (each.ip.version == 6 and each.ip.is_link_local)):
                by_interface.setdefault(each.name, []).append(each.address)
    # Each interface's first address comes before any second one.
    in_turn = itertools.chain.from_iterable(itertools.zip_longest(*by_interface.values()))
    return tuple(filter(None, in_turn))[:_MOST_ADDRESSES]


def _is_own_address(host: str) -> bool:
    if host == socket.gethostname():
        return True
    try:
        candidates = socket.getaddrinfo(host, 0, type=socket.SOCK_DGRAM)
    except (OSError, UnicodeError):
        return False
    for family, kind, _, _, address in candidates:
        try:
            with socket.socket(family, kind) as trial:
                trial.bind(address)
        except OSError:
            continue
        return True
    return False


def _port_taken(hello: Hello, error: OSError, new_port: int | None) -> Finding:
    port = hello.spec.master_port
    owner = ports.owner(port)
    if isinstance(error, PermissionError):
        summary = f"Port {port} on {hello.hostname} is reserved for root."
    else:
        summary = f"Port {port} on {hello.hostname} is taken by {owner or 'a process of another user'}."
    remedies = advise(CauseId.PORT_IN_USE, Facts(port=port, owner=owner))
    finding = Finding(CauseId.PORT_IN_USE, "certain", summary, (0,), (hello.hostname,), remedies=remedies)
    if new_port is None:
        return finding
    move = Remedy(f"Use port {new_port}.", {"MASTER_PORT": str(new_port)}, verified=True, applied=True)
    return replace(finding, remedies=(move, *(each for each in remedies if each.kind != "workaround")))
