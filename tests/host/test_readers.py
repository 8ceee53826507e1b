"""Reading GPUs, PCI, RDMA and ports. Only NVML's answers and the sysfs tree are simulated."""

import os
import socket
import sys

import psutil
import pytest

from rankup.host import gpus, libnccl, limits, pci, ports, rdma, survey
from rankup.host.gpus import Gpu
from tests.preflight.simulated.machine import Machine
from tests.support.processes import free_port


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path, 4, island=2, near="NVL", far="SYS")


@pytest.fixture
def ask_nvml(machine, monkeypatch):
    def ask(**options):
        for name, value in machine.env().items():
            monkeypatch.setenv(name, value)
        return gpus.read(machine.root, **options)

    return ask


def test_nvml_gives_the_driver_and_the_topology(ask_nvml):
    found = ask_nvml()
    assert (found.driver, found.cuda, found.error) == ("550.54.15", 12040, "")
    assert found.devices[1] == Gpu("GPU-0001", "NVIDIA A40", "0000:1b:00.0", ("NVL", "", "SYS", "SYS"))


def test_a_lost_gpu_is_kept_and_a_forbidden_one_is_not(machine, ask_nvml):
    machine.nvml["gpus"][0]["error"] = ["Insufficient Permissions", 4]
    machine.nvml["gpus"][2]["error"] = ["GPU is lost", 15]
    assert [gpu.fault for gpu in ask_nvml().devices] == ["", "GPU is lost", ""]


@pytest.mark.parametrize(
    ("error", "options", "words"),
    [
        ("hang", {"timeout": 1}, "no answer within 1 s"),
        ("crash", {}, "status 139"),
        ("Not Loaded", {}, "Not Loaded"),
    ],
)
def test_a_sick_driver_costs_only_the_answer(machine, ask_nvml, error, options, words):
    machine.nvml["error"] = error
    assert words in ask_nvml(**options).error


def test_the_real_bindings_give_an_answer_with_or_without_a_driver(machine):
    found = gpus.read(machine.root)
    assert found.driver or "Library Not Found" in found.error or "Driver Not Loaded" in found.error


def test_without_a_driver_nvml_is_not_asked(tmp_path):
    assert gpus.read(tmp_path) is None


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        (None, "GPU-aa GPU-ab GPU-b0"),
        ("", ""),
        ("2, 0", "GPU-b0 GPU-aa"),
        ("0,-1,1", "GPU-aa"),
        ("1,7,0", "GPU-ab"),
        ("0,0", ""),
        ("GPU-b,GPU-a", "GPU-b0"),
        ("MIG-12", "MIG-12"),
        ("NoDevFiles", ""),
    ],
)
def test_cuda_visible_devices(selection, expected):
    devices = [Gpu(uuid) for uuid in ("GPU-aa", "GPU-ab", "GPU-b0")]
    assert list(gpus.visible(devices, selection)) == expected.split()


def test_acs_counts_only_when_it_redirects_and_is_unknown_to_a_plain_user(machine):
    def read():
        return pci.read(["0000:1a:00.0", "0000:ff:00.0"], machine.root)

    machine.set_acs(0b00001)
    machine.set_iommu("identity")
    assert read() == pci.Pci(missing=("0000:ff:00.0",))
    machine.set_acs(0b11101)
    machine.set_iommu("DMA-FQ")
    assert (read().acs_bridges, read().translated) == (("0000:00:01.0",), ("0000:1a:00.0",))
    (machine.bridge / "config").write_bytes(bytes(64))
    assert (read().acs_bridges, read().acs_readable) == ((), False)


def test_rdma_ports_and_the_routable_gid(machine):
    machine.add_rdma("mlx5_0")
    machine.add_rdma("mlx5_1", "InfiniBand", active=False)
    roce, infiniband = rdma.read(machine.root)
    assert (str(roce), roce.active, len(roce.gids), roce.routable_gids) == ("mlx5_0:1", True, 4, [3])
    assert (infiniband.active, infiniband.link, infiniband.gids) == (False, "InfiniBand", ())


def test_rdma_ports_are_read_beside_any_makers_gpus(machine, monkeypatch):
    machine.add_rdma("bnxt_re0")
    monkeypatch.setattr(gpus, "read", lambda _: None)
    for seen, count in (((), 0), (("an AMD GPU",), 1)):
        monkeypatch.setattr(gpus, "seen_by_job", lambda *_, seen=seen: seen)
        assert len(survey.take(root=machine.root).rdma_ports) == count


@pytest.mark.parametrize(
    ("capabilities", "users", "exempt"),
    [
        ("a80465fb", "0 0 4294967295", True),
        ("a80425fb", "0 0 4294967295", False),
        ("1ffffffffff", "0 1000 1", False),
    ],
)
def test_ipc_lock_lifts_the_memlock_limit_outside_a_user_namespace(machine, capabilities, users, exempt):
    machine.write("proc/self/status", f"CapPrm:\t1ffffffffff\nCapEff:\t{capabilities:0>16}\n")
    machine.write("proc/self/uid_map", f"{users}\n")
    assert limits.may_lock_any_memory(machine.root) == exempt


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"LD_LIBRARY_PATH": "/own"}),
        ({"LD_LIBRARY_PATH": "/opt", "LD_PRELOAD": "libnccl-net.so"}, {"LD_LIBRARY_PATH": "/own:/opt"}),
        ({"LD_PRELOAD": "/opt/libnccl.so.2.18 a.so"}, {"LD_LIBRARY_PATH": "/own", "LD_PRELOAD": "a.so"}),
        ({"LD_PRELOAD": "libnccl.so"}, {"LD_LIBRARY_PATH": "/own", "LD_PRELOAD": None}),
    ],
)
def test_preferring_a_libnccl_leaves_other_libraries_alone(before, after):
    assert libnccl.preferring("/own/libnccl.so.2", before) == after


def test_a_port_s_owner_is_named_without_its_arguments(start, tmp_path):
    port = free_port()
    assert ports.owner(port) == ""
    (tmp_path / "train.py").write_text(
        f"import signal, socket; s = socket.create_server(('127.0.0.1', {port})); print('up'); signal.pause()"
    )
    process = start(sys.executable, "-u", "train.py", "--token", "hunter2")
    process.wait_for("up")
    assert ports.owner(port).startswith(
        f"{os.path.basename(sys.executable)} train.py (pid {process.pid}, user "
    )


def test_a_port_that_workers_inherited_is_their_parent_s(start):
    port = free_port()
    script = f"import os, signal, socket; s = socket.create_server(('127.0.0.1', {port}))\n"
    process = start(sys.executable, "-u", "-c", script + "os.fork() or print('forked'); signal.pause()")
    process.wait_for("forked")
    assert f"(pid {process.pid}, " in ports.owner(port)


def test_a_port_whose_process_cannot_be_seen_still_has_a_user():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        # A socket on its way to another process is in no table of descriptors.
        sender, receiver = socket.socketpair()
        socket.send_fds(sender, [b"x"], [server.fileno()])
    with sender, receiver:
        assert ports.owner(port) == f"a process of user {psutil.Process().username()}"


def test_a_port_that_an_outgoing_connection_took_has_an_owner_too():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as client,
    ):
        assert f"pid {os.getpid()}" in ports.owner(client.getsockname()[1])
