"""Which commands count as the job's."""

import shlex

import pytest

from rankup.control import identity
from rankup.control.messages import OPENING, Hello
from rankup.control.participants import Arrival, Participants
from rankup.job.spec import JobSpec


@pytest.fixture(autouse=True)
def no_scheduler(monkeypatch):
    for name in ("RANKUP_TOKEN", *identity._ALLOCATIONS):
        monkeypatch.delenv(name, raising=False)


def hello(number, command, **spec):
    """Of the host `gpuN`. `{n}` is its number, and from 2 on it is a spare."""
    place = {"node_rank": number} if number < 2 else {"node_rank": None, "spare": True}
    spec = JobSpec(**{"nnodes": 2, "master_port": 1, **place, **spec})
    host = f"gpu{number}.lab"
    return Hello(host, spec, host, identity=identity.of(shlex.split(command.format(n=number)), spec, host))


def job(*members):
    participants = Participants(members[0])
    participants.arrivals += map(Arrival, members[1:])
    return participants


def refusal(ours, theirs, **spec):
    return job(hello(0, ours), hello(1, ours)).other_job(hello(2, theirs, **spec), is_extra=True)


@pytest.mark.parametrize(
    "command",
    [
        "train.py --lr 0.1 --fold 0 --layers 1",
        "/mnt/{n}/train.py",
        "/env{n}/bin/accelerate launch --machine_rank {n} --main_process_ip gpu0 /mnt/{n}/train.py",
        "train.py --node-rank={n} --dist-url tcp://gpu0.lab:1 --lora-rank 1",
        "train.py trainer.node_rank={n} +log=/logs/gpu{n}.txt",
        "train.py --name gpu{n}.lab --pod-index {n}",
    ],
)
def test_what_is_known_to_differ_by_node_delays_no_first_node_and_keeps_no_spare_out(command):
    assert not job(hello(0, command)).other_job(hello(1, command), is_extra=False)
    assert not refusal(command, command)


@pytest.mark.parametrize("command", ["t.py --seed 10{n}", "t.py /data/part{n} 8", "sh -c 'python t.py {n}'"])
def test_the_first_nodes_show_what_else_differs_by_node(command):
    assert not refusal(command, command)


def test_options_may_be_written_in_another_order_and_form():
    assert not refusal("t.py --batch-size 8 --amp --lr=1", "t.py --lr 1 --batch_size=8 --amp")


def test_an_option_that_only_node_0_has():
    members = job(hello(0, "t.py --wandb --lr 1"), hello(1, "t.py --lr 1"))
    assert not members.other_job(hello(2, "t.py --lr 1"), is_extra=True)
    assert members.other_job(hello(2, "t.py --lr 2"), is_extra=True)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("t.py --data A", "t.py --data B"),
        ("t.py", "t.py --amp"),
        ("t.py --amp", "t.py"),
        ("t.py --fold 0", "t.py --fold 2"),
        ("t.py --rank 8", "t.py --rank 16"),
        ("t.py a/config.py", "t.py b/config.py"),
        ("t.py model=small", "t.py model=large"),
        ("t.py --seed 10{n} --lr 1", "t.py --seed 10{n} --lr 2"),
        ("t.py --out /A/gpu{n}", "t.py --out /B/gpu{n}"),
        ("python a.py", "python b.py"),
        ("t.py " + "x " * 900 + "A", "t.py " + "x " * 900 + "B"),
    ],
    ids=lambda command: command[:30],
)
def test_another_jobs_arguments(ours, theirs):
    assert refusal(ours, theirs) == "has other arguments"


def test_another_shape():
    assert refusal("t.py", "t.py", nproc=2) == "has another number of ranks"
    assert refusal("t.py", "t.py", nnodes=3) == "has another --nnodes"
    uneven = job(hello(0, "t.py", nproc=4), hello(1, "t.py", nproc=2))
    assert not uneven.other_job(hello(2, "t.py", nproc=2), is_extra=True)


@pytest.mark.parametrize(
    ("first", "late", "token", "gets_in"),
    [("77", "7", "", True), ("77", "8", "", False), ("77", "", "", False), ("77", "8", "t", True),
     ("78", "9", "", True), (("", ""), "8", "", True)],
)  # fmt: skip
def test_the_schedulers_job_or_the_token(monkeypatch, first, late, token, gets_in):
    def in_allocation(number, name):
        monkeypatch.setenv("SLURM_JOB_ID", name)
        return hello(number, "t.py")

    monkeypatch.setenv("RANKUP_TOKEN", token)
    members = job(*map(in_allocation, (0, 1), first))
    assert (not members.other_job(in_allocation(2, late), is_extra=True)) == gets_in


@pytest.mark.parametrize(
    "spec",
    [
        {"job_id": "slurm-7.0", "scheduled": True},
        {"job_id": "7", "extra_nodes": 2, "node_rank": None, "spare": False},
    ],
)
def test_an_id_that_is_proof_enough(spec):
    members = job(hello(0, "t.py", **spec), hello(1, "t.py", **spec))
    assert not members.other_job(hello(2, "t.py --cache /tmp", nproc=2, **spec), is_extra=True)
    assert members.other_job(hello(2, "t.py", **{**spec, "job_id": "8"}), is_extra=True)


def test_a_hello_is_small_and_holds_no_argument():
    data = OPENING.pack(hello(1, "t.py --token hunter22 \udcff " + "/data/shard " * 5000))
    assert len(data) < 10_000
    assert b"hunter22" not in data
