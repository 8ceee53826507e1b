"""The first real error, inside whatever wraps it; and losses that stop being numbers."""

import pytest

from tests.explain.samples import (
    OOM,
    STEPS,
    SYSTEM_ERROR,
    explained,
    nccl,
    raised,
    start_up,
    timed_out,
    warning,
)

CHAINED = "\nThe above exception was the direct cause of the following exception:\n\n"
CHECKPOINT = raised("torch.distributed.checkpoint.api.CheckpointException: CheckpointException ranks:[2]", 7)
RAY = raised("ray.exceptions.RayTaskError(RuntimeError): ray::Worker.fit() (pid=31, ip=10.4.0.1)")
TRAP = raised("RuntimeError: CUDA error: unspecified launch failure")
ILLEGAL = "Cuda failure 700 'an illegal memory access was encountered'"


def failure_in(file, text="Cuda failure 2 'out of memory'", *trace):
    frames = nccl(0, *(f"{each}:100 -> 1" for each in trace))
    last = raised(SYSTEM_ERROR.replace("system", "cuda"), 0) + f"[rank0]: Last error:\n[rank0]: {text}\n"
    return nccl(0, f"{file}:100 NCCL WARN {text}") + frames + last


CASES = {
    "Ray around a known error": ("gpu-oom", RAY, f'  File "a.py", line 1, in fit\n    go()\n{OOM}\n'),
    "Ray around NCCL": ("insufficient-evidence", RAY, raised(SYSTEM_ERROR)),
    "Ray alone": ("user-exception", RAY),
    "Lightning around a timeout": (
        "collective-timeout",
        raised("pytorch_lightning.utilities.exceptions.DeadlockDetectedException: DeadLock detected"),
        timed_out(0, 9),
    ),
    "an empty queue before a killed worker": (
        "host-oom",
        raised("_queue.Empty"),
        CHAINED,
        raised("RuntimeError: DataLoader worker (pid 81) is killed by signal: Killed."),
    ),
    "vLLM's timeout": (
        "collective-timeout",
        raised("TimeoutError"),
        CHAINED,
        raised("TimeoutError: RPC call to execute_model timed out."),
        raised("vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue."),
    ),
    "vLLM's timeout after a worker's error": (
        "gpu-oom",
        raised(OOM),
        raised("TimeoutError: RPC call to execute_model timed out."),
    ),
    "vLLM's wait for a long compilation": (
        "healthy",
        "INFO 03-01 10:00:00 [shm_broadcast.py:466] No available shared memory broadcast block found in 60 "
        "s\n",
        "Avg generation throughput: 81.5 tokens/s\nAvg generation throughput: 80.1 tokens/s\n",
    ),
    "SGLang's clean-up": ("insufficient-evidence", "Received sigquit from a child process.\nKilled\n"),
    "DeepEP's trap": ("collective-timeout", "DeepEP timeout check failed: rank = 1, thread = 2\n", TRAP),
    "DeepEP on the CPU": ("collective-timeout", raised("RuntimeError: DeepEP error: CPU recv timeout")),
    "HCCL's timeout": (
        "collective-timeout",
        raised("RuntimeError: ACL stream synchronize failed, error code:507048"),
        "EI0002: [PID: 81] The wait execution of the Notify register times out.\n",
    ),
    "a bare HCCL error": ("insufficient-evidence", raised("RuntimeError: HCCL function error: code is 6")),
    "torchrun's exit barrier before the real error": (
        "peer-unreachable",
        raised("RuntimeError: Socket Timeout").replace("in main", "in _exit_barrier"),
        warning(0, "Net : Connect to 10.4.0.2<40113> failed : No route to host"),
    ),
    "P2P's set-up": ("p2p-unsupported", failure_in("transport/p2p.cc", "Cuda failure 1 'invalid argument'")),
    "P2P's set-up, in other words": ("p2p-unsupported", failure_in("transport/p2p.cc", ILLEGAL)),
    "NVLS's set-up": ("fabric-manager", failure_in("transport/nvls.cc", "Cuda failure 1 'invalid argument'")),
    "SHM's set-up": ("shm-exhausted", failure_in("transport/shm.cc", ILLEGAL)),
    "SHM's set-up, by its trace": (
        "shm-exhausted",
        failure_in("include/alloc.h", "Cuda failure 2 'out of memory'", "transport/shm.cc", "transport.cc"),
    ),
    "a buffer on the GPU": (
        "gpu-oom",
        failure_in("include/alloc.h", "Cuda failure 2 'out of memory'", "channel.cc"),
    ),
    "a login": (
        "launcher-ssh",
        raised(
            "subprocess.CalledProcessError: Command 'ssh gpu2 hostname' returned non-zero exit status 255."
        ),
        CHAINED,
        raised("RuntimeError: Using hostfile at hosts but host=gpu2 was not reachable via ssh."),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_only_finding(name):
    cause, *pieces = CASES[name]
    report = explained(*pieces)
    assert (report.cause, len(report.findings)) == (cause, cause != "healthy")


def test_a_kernel_that_failed_first_is_not_blamed_on_the_transport():
    own = raised("RuntimeError: CUDA error: an illegal memory access was encountered")
    assert explained(own, failure_in("transport/p2p.cc", ILLEGAL)).cause == "cuda-error"


def test_a_bad_access_in_nccl_tests_is_the_transports():
    failure = "gpu1: Test CUDA failure common.cu:297 'an illegal memory access was encountered'\n"
    assert explained(start_up(), failure).cause == "p2p-unsupported"
    assert explained(start_up(), raised(f"RuntimeError: {ILLEGAL}")).cause == "cuda-error"


def test_a_checkpoint_names_the_rank_that_failed_and_not_the_one_that_prints():
    inner = raised("KeyError: 'optimizer'", 7).replace("last):", "last): (RANK 2)")
    (finding,) = explained(CHECKPOINT, inner).findings
    assert (finding.ranks, finding.summary) == ((2,), "The job's own code raised KeyError: 'optimizer'")


def steps(form, numbers):
    return "".join(form.format(number) + "\n" for number in numbers)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (steps("step {} loss nan", range(30, 33)), "non-finite"),
        (steps("{{'loss': 0.0, 'grad_norm': nan, 'epoch': 0.{}}}", range(5)), "non-finite"),
        (
            steps("iteration {}/ 90 | lm loss: 2.5E+00 | loss scale: 1.0 | grad norm: inf |", range(5)),
            "non-finite",
        ),
        (steps("iteration {}/ 90 | loss scale: 4096.0 | grad norm: inf |", range(12)), "healthy"),
        (
            steps("iteration {}/ 90 | loss scale: 1.0 | number of skipped iterations: 1 |", range(9)),
            "non-finite",
        ),
        (raised("AssertionError: Rank 3: found NaN in local grad norm"), "non-finite"),
        (steps("step {} loss nan", range(30, 40)) + "step 40 loss 2.1\n", "healthy"),
        (steps("step 30 loss nan on GPU {}", range(8)), "healthy"),
        (steps("step {} loss 2.1 best_loss inf val_loss nan", range(9)), "healthy"),
        (steps("step {} loss info: none", range(9)), "healthy"),
        (
            "[deepspeed] OVERFLOW! Rank 0 Skipping step. Attempted loss scale: 65536, reducing to 32768\n",
            "healthy",
        ),
    ],
)
def test_values_that_stay_non_finite(text, cause):
    assert explained(STEPS, text).cause == cause


@pytest.mark.parametrize(
    "text",
    [
        r'{"error": "Traceback (most recent call last):\n  File \"a.py\", line 3, in f\nKeyError: 1\n"}',
        'File "/work/models/attention.py", line 30, in forward assert heads > 0 AssertionError',
        "Value error, The model is too long. [type=value_error]",
        '  File "/work/a.py", line 3, in f\nStopIteration',
    ],
)
def test_an_exception_that_has_lost_its_shape_is_still_the_jobs_own(text):
    assert explained(f"{text}\n").cause == "user-exception"
