"""The first remedy follows what the error says, and whose code it arose in."""

import pytest

from tests.explain.samples import OOM, STEPS, explained, raised, timed_out

PACKAGES = "/env/lib/python3.12/site-packages"
ILLEGAL = "RuntimeError: CUDA error: an illegal memory access was encountered"


def inside(path, exception, function="forward"):
    return raised(exception, file=f"{PACKAGES}/{path}").replace("in main", f"in {function}")


def fragmented(unused):
    return raised(
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.00 GiB. GPU 0 has a total capacity "
        f"of 40.00 GiB of which 12.00 MiB is free. {39 - unused} GiB is allocated by PyTorch, and {unused} "
        "GiB is reserved by PyTorch but unallocated."
    )


CASES = {
    "its own request": (
        raised("ValueError: No room. Please pass --zap 2. Thanks."),
        "says: Please pass --zap 2.",
    ),
    "a request on its next line": (raised("ValueError: No room.\nSet zap=2 to go on."), "says: Set zap=2"),
    "a request for a report": (raised("ValueError: No room. Please report this."), "Fix the exception"),
    "a known kind": (raised("ValueError: Set trust_remote_code=True."), "If you trust"),
    "a kind in a later exception": (
        raised("requests.HTTPError: no")
        + "The above exception was the direct cause of the following exception:\n"
        + raised("OSError: You are trying to access a gated repo."),
        "HF_TOKEN",
    ),
    "other weights": (raised("KeyError: 'model.layers.0.mlp.weight'"), "The weights do not fit"),
    "a refused option": (raised("ValueError: zap does not support fp8"), "Turn off or replace"),
    "a library's slip": (inside("zap/a.py", "AttributeError: no b"), "raised inside zap"),
    "a library's refusal": (inside("zap/a.py", "ValueError: bad b"), "Fix the exception"),
    "torch, for its caller": (inside("torch/nn/a.py", "TypeError: bad b"), "Fix the exception"),
    "an engine's slip": (inside("vllm/a.py", "KeyError: 1"), "Update the engine, vllm"),
    "the engine that it names": ("sglang is absent\n" + inside("vllm/a.py", "KeyError: 1"), "engine, vllm"),
    "a program around an engine": ("vllm 0.9\n" + raised("KeyError: 1"), "Fix the exception"),
    "an engine's part": (inside("sglang/srt/layers/attention/a.py", ILLEGAL), "--attention-backend"),
    "a library's kernel": (inside("zap/a.py", ILLEGAL), "raised inside zap"),
    "an index": (inside("zap/a.py", "RuntimeError: CUDA error: device-side assert triggered"), "token id"),
    "an engine's weights": (inside("vllm/a.py", OOM, "load_model"), "more GPUs"),
    "an engine's step": (inside("vllm/a.py", OOM), "lower --gpu-memory-utilization"),
    "an engine known by its prefix": (f"[2026-01-01 10:00:00 TP0] {OOM}\n", "--mem-fraction-static"),
    "a trainer beside an engine": ("vllm 0.9\n" + inside("verl/a.py", OOM), "smaller batch"),
    "a GPU that was full at once": (
        inside("torch/distributed/a.py", "RuntimeError: CUDA error: out of memory", "barrier"),
        "full before the job",
    ),
    "much that is unused": (fragmented(9), "grow its segments"),
    "little that is unused": (fragmented(2), "smaller batch"),
    "Intel's GPUs": (STEPS + raised("RuntimeError: 40 (UR_RESULT_ERROR_OUT_OF_RESOURCES)"), "smaller batch"),
    "the compiler's memory": ("ninja: build stopped\nKilled\n", "Compile fewer"),
    "a missing library": (
        raised("ImportError: libcudart.so.12: cannot open shared object file"),
        "libcudart.so.12",
    ),
    "a crash after the plugin": (
        "NCCL INFO NET/OFI Selected efa\nSegmentation fault\n",
        "without NCCL's network",
    ),
    "a rank that finished one": (
        timed_out(0, 2) + "[1] finished collective #2, but didn't join collective #3\n",
        "holds the rank up",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_first_remedy(name):
    text, has = CASES[name]
    assert has in explained(text).findings[0].remedies[0].summary


@pytest.mark.parametrize("said", ["Address already in use", "zmq.error.ZMQError: Address already in use"])
def test_a_servers_own_port_is_not_the_rendezvous(said):
    assert "not the port of the rendezvous" in explained(f"{said}\n").findings[0].summary
