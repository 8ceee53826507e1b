"""The rankup backend and `rankup bench` on CUDA tensors."""

import json

import pytest

from tests.support.processes import free_port

pytestmark = pytest.mark.gpu


def torchrun(start, node, *words):
    place = ("--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}")
    return start(node.python, "-m", "torch.distributed.run", *place, *words, host=node)


def test_values_streams_and_devices_are_right(node, start, jobs):
    job = torchrun(start, node, jobs / "backend_tensors.py")
    assert job.wait() == 0, job.output
    assert job.stdout.count("all is right") == 2


def test_it_trains_in_place_of_nccl(node, runs, jobs):
    flags = ("--no-check", "--backend=rankup", "--nproc-per-node=2", f"--master-port={free_port()}")
    job = runs.node(*flags, jobs / "backend_training.py", "nccl", host=node)
    assert job.wait() == 0, job.output
    assert job.stdout.count("cuda:rankup") == 2


def test_it_trains_as_the_cuda_half_of_a_mixed_group(node, start, jobs):
    job = torchrun(start, node, jobs / "backend_training.py", "cpu:gloo,cuda:rankup")
    assert job.wait() == 0, job.output
    assert job.stdout.count("trained on cpu:gloo,cuda:rankup") == 2


@pytest.mark.one_torch
def test_bench_measures_it_beside_nccl(node, start):
    # NCCL refuses two ranks on one GPU.
    backends = ["nccl", "rankup"] if node.gpus > 1 else ["rankup"]
    flags = ["--device=cuda", "--nproc-per-node=2", f"--master-port={free_port()}", "--json"]
    flags += ["-b1K", "-e1M", "-f32", "-n2", *(f"--backend={backend}" for backend in backends)]
    job = start(node.python, "-m", "rankup", "bench", "all_reduce", *flags, host=node)
    assert job.wait() == 0, job.output
    report = json.loads(job.stdout)
    assert report["facts"]["ranks"] == "2 on 1 host, cuda tensors"
    assert [(each["backend"], each["size"], each["wrong"]) for each in report["measurements"]] == [
        (backend, size, 0) for backend in backends for size in (1 << 10, 1 << 15, 1 << 20)
    ]
