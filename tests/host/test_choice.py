"""Our prediction of the interface, against what real NCCL and real Gloo pick."""

import json
import sys
from pathlib import Path

import pytest

from tests.support.needs import need

LIBRARIES = Path(__file__).parents[2] / ".cache/nccl"

# Each case runs in a fork, since NCCL makes its choice once. The id holds the root's socket address.
COMPARE_NCCL = """
import ctypes, ipaddress, json, os, socket, sys
from rankup.host import choice, interfaces, libnccl, settings

nccl, release = ctypes.CDLL(sys.argv[1]), libnccl.identify(sys.argv[1]).release
for env in json.loads(sys.argv[2]):
    if os.fork():
        os.wait()
        continue
    os.environ.update(env)
    ours = choice.nccl(interfaces.read(), settings.read().values(), release).interface
    root, real = ctypes.create_string_buffer(128), None
    if nccl.ncclGetUniqueId(root) == 0:
        ipv4 = int.from_bytes(root.raw[8:10], sys.byteorder) == socket.AF_INET
        real = str(ipaddress.ip_address(root.raw[12:16] if ipv4 else root.raw[16:32]))
    print(json.dumps([env, real, ours and ours.address]), flush=True)
    os._exit(0)
"""
COMPARE_GLOO = """
import json, os, psutil, socket, sys, torch.distributed as dist
from rankup.host import choice, interfaces

for hostname, env in json.loads(sys.argv[1]):
    if os.fork():
        os.wait()
        continue
    socket.sethostname(hostname)
    os.environ.update(env)
    ours = choice.gloo(interfaces.read(), env, hostname, interfaces.resolve(hostname)).interface
    try:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        real = min(psutil.Process().net_connections(), key=lambda each: each.fd).laddr.ip
    except RuntimeError:
        real = None
    print(json.dumps([[hostname, env], real, ours and ours.address]), flush=True)
    os._exit(0)
"""

# Interfaces in the order of their creation. "!" marks one that has no carrier.
NETWORKS = {
    "loopback alone": [],
    "docker first": ["docker0 172.17.0.1/16", "eno1 10.1.0.2/24"],
    "docker alone": ["docker0 172.17.0.1/16"],
    "a compose bridge first": ["br-5f2a 172.18.0.1/16", "eth1 10.1.0.2/24", "eth10 10.2.0.2/24"],
    "libvirt first": ["virbr0 192.168.122.1/24", "eth1 10.1.0.2/24"],
    "libvirt alone": ["virbr0 192.168.122.1/24"],
    "InfiniBand last": ["eth1 10.1.0.2/24", "ib0 10.2.0.2/24", "ib1 10.3.0.2/24"],
    "InfiniBand without IPv4": ["eth1 10.1.0.2/24", "ib0 fe80::2/64"],
    "a dead link first": ["!eno1 10.1.0.2/24", "eth1 10.2.0.2/24"],
    "both families": ["eno1 fd00:1::2/64", "eth1 10.1.0.2/24 fd00:2::2/64", "local0 10.3.0.2/24"],
}
NAMES = ["eth", "eth10,eth1", "=eth", "=eth10", "^docker", "^lo,docker", "^=lo,eth1", "ETH", "e", "ib1,ib0"]
NAMES += ["eth1:1", "nothing, eth1", '"eth1"', ",,", "lo"]
SETTINGS = [
    {},
    *({"NCCL_SOCKET_IFNAME": names} for names in NAMES),
    *({"NCCL_SOCKET_FAMILY": family} for family in ("AF_INET", "AF_INET6", "ipv4")),
]


def add_interfaces(host, network):
    script = ["ip link delete eth0"]
    for number, entry in enumerate(network):
        name, *addresses = entry.lstrip("!").split()
        script += [f"ip link add {name} type veth peer name spare{number}"]
        script += [f"ip link set {end} addrgenmode none" for end in (name, f"spare{number}")]
        script += [f"ip address add {each} dev {name}{' nodad' * (':' in each)}" for each in addresses]
        script += [f"ip link set {name} up"]
        if not entry.startswith("!"):
            script += [
                f"ip link set spare{number} up",
                f"until ip link show {name} | grep -q 'state UP'; do sleep 0.02; done",
            ]
    host.sh("\n".join(script))


def library(release):
    path = LIBRARIES / release / "nvidia/nccl/lib/libnccl.so.2"
    need(path.exists(), f"no libnccl in {path.parent}: `make integration` fetches it")
    return path


def answers(process, count):
    assert process.wait() == 0, process.output
    rows = [json.loads(line) for line in process.stdout.splitlines() if line.startswith("[")]
    assert len(rows) == count, process.output
    assert [(case, ours) for case, _, ours in rows] == [(case, real) for case, real, _ in rows]
    return [real for _, real, _ in rows]


@pytest.mark.integration
@pytest.mark.parametrize("release", ["old", "new"])
@pytest.mark.parametrize("network", NETWORKS)
def test_nccl_picks_what_we_predict(make_hosts, start, release, network):
    path, (host,) = library(release), make_hosts(1)
    add_interfaces(host, NETWORKS[network])
    real = answers(
        start(sys.executable, "-c", COMPARE_NCCL, path, json.dumps(SETTINGS), host=host), len(SETTINGS)
    )
    assert real[0] is not None
    assert None in real


@pytest.mark.integration
def test_nccl_reads_its_file_as_we_do(make_hosts, start, tmp_path):
    path, (host,) = library("new"), make_hosts(1)
    add_interfaces(host, NETWORKS["a compose bridge first"])
    texts = ["NCCL_SOCKET_IFNAME=eth10", "export NCCL_SOCKET_IFNAME=eth10", "#NCCL_SOCKET_IFNAME=eth10"]
    for number, text in enumerate(texts):
        (tmp_path / str(number)).write_text(text + "\n")
    cases = [{"NCCL_CONF_FILE": str(tmp_path / str(number))} for number in range(len(texts))]
    cases.append({**cases[0], "NCCL_SOCKET_IFNAME": "=eth1"})
    real = answers(start(sys.executable, "-c", COMPARE_NCCL, path, json.dumps(cases), host=host), len(cases))
    assert real == ["10.2.0.2", "172.18.0.1", "172.18.0.1", "10.1.0.2"]


@pytest.mark.integration
def test_gloo_picks_what_we_predict(make_hosts, start):
    (host,) = make_hosts(1)
    add_interfaces(host, NETWORKS["both families"])
    for name, address in {"debian": "127.0.1.1", "right": "10.3.0.2", "stale": "10.9.9.9"}.items():
        host.resolve(name, address)
    cases = [[name, {}] for name in ("debian", "right", "stale", "unknown")]
    names = ("eth1", "eno1", "eth", "=eth1", "local0,eth1", "eth1,ens5", "e")
    cases += [["right", {"GLOO_SOCKET_IFNAME": name}] for name in names]
    real = answers(start(sys.executable, "-c", COMPARE_GLOO, json.dumps(cases), host=host), len(cases))
    assert real[:4] == ["127.0.1.1", "10.3.0.2", "127.0.0.1", "127.0.0.1"]
