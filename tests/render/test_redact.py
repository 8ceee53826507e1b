import ipaddress
import itertools
import random

import pytest

from rankup import causes
from rankup.render.redact import redact
from rankup.report import Evidence, Finding, Host, Remedy, Report
from tests.render.samples import broken_job


@pytest.fixture(autouse=True)
def a_nameless_machine(monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "localhost")
    monkeypatch.setenv("LOGNAME", "root")


def hide(*lines, hosts=()):
    finding = Finding(
        "unknown", "possible", "", evidence=tuple(Evidence("job.log", 1, line) for line in lines)
    )
    hidden = redact(Report("explain", "failed", (finding,), hosts=tuple(map(Host, hosts))))
    return [evidence.text for evidence in hidden.findings[0].evidence]


@pytest.mark.parametrize(
    "line",
    [
        "transport/net_ib.cc:1295 NCCL WARN NET/IB : Got completion with error 12",
        "Channel 00/02 : 0[0] -> 1[1] via P2P/IPC/read, Trees [0] 1/-1/-1->0->-1, 12.5 GB/s",
        "/usr/lib/x86_64-linux-gnu/libnccl.so.2.21.5 and /usr/local/cuda-12.4/lib64/libcudart.so.12",
        "/opt/conda/lib/python3.11/site-packages/torch/distributed/distributed_c10d.py:2050",
        "/sys/class/pci_bus/0000:21/../../0000:21:00.0",
        "/dev/shm/nccl-WU88OE /dev/shm /etc/nccl.conf ~/.nccl.conf",
        "NCCL version 2.21.5+cuda12.4, driver 550.54.15, cuDNN 9.1.0.70, nvidia-cublas-cu12==12.4.5.8",
        "127.0.0.1 127.0.1.1 [::1]:29500 [::]:29500 0.0.0.0 255.255.255.0 ::ffff:127.0.0.1 localhost:29500",
        "c10d::add(int) in std::bad_alloc at 12:30:45, memcpy@GLIBC_2.14",
        "see https://pytorch.org/docs/stable/elastic/errors.html and /pytorch/torch/csrc/cuda/nccl.cpp:12",
        "rank0: RuntimeError: no",
        "mlx5_0: the port is down",
        "init(master_addr=args.master_addr, cache=self.local)",
        "--tokenizer bert --max_tokens=5",
    ],
)
def test_what_a_maintainer_needs_stays(line):
    assert hide(line) == [line]


@pytest.mark.parametrize(
    ("line", "hidden"),
    [
        (
            "zeus7:12:34 [0] NCCL INFO ZEUS7 zeus7-ib zeus70",
            "host-1:12:34 [0] NCCL INFO host-1 host-1-ib zeus70",
        ),
        ("\x1b[31mzeus7:12:34 [0] x", "host-1:12:34 [0] x"),
        ("  host      : zeus7.lab.example", "  host      : host-1.domain-1"),
        (
            "connect to [zeus7]:29500, (hera, 29500) or to (hera, 80)",
            "connect to [host-1]:29500, (host-2, 29500) or to (host-2, 80)",
        ),
        ("MASTER_ADDR=zeus7 --init tcp://hera:23456", "MASTER_ADDR=host-2 --init tcp://host-1:23456"),
        ("[zeus7:157  :4:419] Caught signal 11", "[host-1:157  :4:419] Caught signal 11"),
        ("zeus7: RuntimeError: no", "host-1: RuntimeError: no"),
        ("mpirun -H zeus7:8,hera:8", "mpirun -H host-1:8,host-2:8"),
        ("closed by peer zeus7.lab.example<4012>", "closed by peer host-1.domain-1<4012>"),
        ("at pod-3.team.svc.cluster.local.", "at host-1.domain-1."),
        ("ip-10-1-2-3 ssh kim@hera", "host-2 ssh user-1@host-1"),
        ("/home/kim/secret/train.py:4 by kim", "/home/user-1/dir-1/train.py:4 by user-1"),
        ('File "/mnt/My Big Plan/run.py", line 3', 'File "/mnt/dir-1/run.py", line 3'),
        ("/data/patients/list.csv, patients/b.pt", "/data/dir-1/file-1.csv, dir-1/file-2.pt"),
        (
            "/nfs/lab/venv/lib/python3.11/site-packages/torch/nn/x.py",
            "/dir-1/dir-2/venv/lib/python3.11/site-packages/torch/nn/x.py",
        ),
        ("PATH=/usr/bin:/opt/acme/bin:~/acme", "PATH=/usr/bin:/opt/dir-1/bin:~/dir-1"),
        ("C:\\Users\\kim\\plan\\train.py", "C:\\Users\\user-1\\dir-1\\train.py"),
        ("runs/x/nccl.zeus7.123.log", "runs/dir-1/nccl.host-1.123.log"),
        ("s3://acme-bucket/plans/a.pt", "s3://host-1/dir-1/file-1.pt"),
        (
            "eth0:10.3.7.9<0>, [10.3.7.1]:80 in 10.3.0.0/16.",
            "eth0:240.0.0.9<0>, [240.0.0.1]:80 in 240.0.0.0/16.",
        ),
        ("::ffff:10.3.7.9 0000:0000:0000:0000:0000:ffff:0a03:0709", "::ffff:240.0.0.9 ::ffff:240.0.0.9"),
        ("ib0:fe80::966d:ae03:8b:df78%ib0<53249>", "ib0:fe80::78%ib0<53249>"),
        ("2001:db8:5::17: refused", "3fff::17: refused"),
        ("02:42:ac:11:00:02 GPU-979426f2-893a-7cbb-c4cf-81472f89a462", "mac-1 GPU-uuid-1"),
        ("HF_TOKEN=abc --api-key xyz", "HF_TOKEN=(secret) --api-key (secret)"),
    ],
)
def test_what_is_private_goes(line, hidden):
    assert hide(line) == [hidden]


def test_a_known_host_is_hidden_in_all_its_forms():
    lines = ("zeus1, zeus10.", "zeus1.lab.example", "zeus1_123_0", "zeus[1,10]", "zeus1.zeus10.log")
    assert hide(*lines, hosts=("zeus1", "zeus10 (node 3)")) == [
        "host-1, host-2.",
        "host-1.domain-1",
        "host-1_123_0",
        "hosts-1",
        "host-1.host-2.log",
    ]


def test_hosts_that_are_named_like_aliases_stay_apart():
    assert hide("host-2 waits for host-1", hosts=("host-2", "host-1")) == ["host-1 waits for host-2"]


def test_this_machine_and_its_user_are_known(monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "zeus7")
    monkeypatch.setenv("LOGNAME", "kim")
    assert hide("kim on zeus7") == ["user-1 on host-1"]


@pytest.mark.parametrize(("kind", "base", "bits"), [(4, "10.0.0.0", 24), (6, "2001:db8::", 96)])
def test_aliases_share_exactly_the_subnets_that_the_addresses_did(kind, base, bits):
    rng = random.Random(kind)
    first = ipaddress.ip_address(base) + rng.getrandbits(bits)
    real = [type(first)(int(first) ^ rng.getrandbits(rng.randint(1, bits))) for _ in range(60)]
    aliases = [ipaddress.ip_address(text) for text in hide(*map(str, real))]
    assert set(real).isdisjoint(aliases)
    for (a, alias_a), (b, alias_b) in itertools.combinations(zip(real, aliases, strict=True), 2):
        assert (int(a) ^ int(b)).bit_length() == (int(alias_a) ^ int(alias_b)).bit_length()


def test_every_part_of_a_report_gets_the_same_aliases():
    report = redact(broken_job(128, 8))
    assert "gpu-" not in str(report)
    (host,) = report.findings[0].hosts
    assert host == report.ranks[512].host == report.hosts[64].name
    assert {route.target for route in report.routes if route.outcome == "failed"} == {host}
    assert len({each.name for each in report.hosts}) == 128


def test_facts_and_settings_are_read_by_their_names():
    facts = {"cuDNN": "9.1.0.70", "MASTER_ADDR": "zeus7", "WANDB_API_KEY": "abc", "run folder": "/x/My Runs"}
    finding = Finding("unknown", "possible", "", remedies=(Remedy("", {"NCCL_HOSTID": "hera"}),))
    report = redact(Report("run", "failed", (finding,), facts=facts))
    assert list(report.facts.values())[:4] == ["9.1.0.70", "host-2", "(secret)", "/dir-1/dir-2"]
    assert report.findings[0].remedies[0].env == {"NCCL_HOSTID": "host-1"}


def test_the_raw_snapshots_of_attach_are_left_out():
    snapshot = {"rank": 0, "host": "zeus7", "frames": [{"file": "/home/kim/train.py", "line": 3}]}
    assert redact(Report("attach", "ok", snapshots=(snapshot,))).snapshots == ()


def test_the_other_end_of_a_failed_transfer_is_hidden_too():
    finding = Finding("ib-link-error", "likely", "hera lost zeus", hosts=("zeus",), pairs=(("hera", "zeus"),))
    (hidden,) = redact(Report("explain", "failed", (finding,))).findings
    assert (hidden.summary, hidden.pairs) == ("host-2 lost host-1", (("host-2", "host-1"),))


def test_a_host_cannot_rename_a_cause():
    report = redact(
        Report("run", "failed", (Finding("peer-unreachable", "certain", "", hosts=("peer", "failed")),))
    )
    assert (report.status, report.cause) == ("failed", "peer-unreachable")


def test_the_catalogues_advice_can_still_be_followed():
    findings = tuple(Finding(c.id, "likely", c.about, remedies=causes.advise(c.id)) for c in causes.every())
    assert redact(Report("explain", "failed", findings)).findings == findings


@pytest.mark.parametrize("piece", ["a", "a.", "/a", "a/", "1.", ":", "a@", "/.", "-", "%", "fe80:"])
def test_a_long_line_does_not_stall_it(piece):
    assert hide(piece * 20_000 + " 10.1.2.3")[0].endswith(" 240.0.0.3")
