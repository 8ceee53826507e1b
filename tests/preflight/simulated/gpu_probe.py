"""The real probe, but for what its ranks do: here they act out NCCL on a machine with the given faults.

It serves only for what the real NCCL of tests/gpu cannot be made to do: NVLink SHARP, an error with no
warning, a crash, and faults of the probe itself. Unlike that simulator, it knows each fault's cure.
"""

import json
import os
import signal
import socket
from pathlib import Path

from rankup.probe import probe

ROOT = Path(os.environ["SIMULATED_MACHINE"])
RUNTIME = json.loads((ROOT / "runtime.json").read_text())
PROBE_PID = os.getpid()
env = os.environ


def log(text):
    with open(env["NCCL_DEBUG_FILE"], "a") as file:
        print(f"{socket.gethostname()}:{os.getpid()}:{os.getpid()} [0] {text}", file=file)


def fail(place, warning, error="unhandled system error"):
    if warning:
        log(f"{place} NCCL WARN {warning}")
    raise RuntimeError(f"NCCL error in: NCCLUtils.cpp:77, {error}, NCCL version {RUNTIME['nccl']}")


def in_set_up(world, faults):
    if "mystery" in faults:
        fail("", "")
    if world > 1 and "nvls" in faults and env.get("NCCL_NVLS_ENABLE") != "0":
        fail("transport/nvls.cc:158", "Cuda failure 1 'invalid argument'", "unhandled cuda error")


def act(test_rank):
    task, rank, report = test_rank.task, test_rank.rank, test_rank.report
    world = 1 if task["alone"] else task["world_size"]
    faults = RUNTIME["faults"] if task["backend"] == "nccl" else []
    with (ROOT / "trials").open("a") as file:
        file.write(f"{Path(env['NCCL_DEBUG_FILE']).with_suffix('').with_suffix('')} {task['backend']}\n")
    report(stage="init")
    if f"no {task['backend']}" in RUNTIME["faults"]:
        raise RuntimeError("it does not work")
    if task["backend"] == "nccl":
        log(f"NCCL INFO NCCL version {RUNTIME['nccl']}+cuda12.4")
        log("NCCL INFO Bootstrap : Using eth0:198.18.0.1<0>")
        in_set_up(world, faults)
    if not test_rank.argument["set_up_only"]:
        report(stage="collective")
        if "wedged" in faults:
            os.kill(PROBE_PID, signal.SIGKILL)
            signal.pause()
        if "segfault" in faults and rank == 1:
            os.kill(os.getpid(), signal.SIGSEGV)
        gigabytes_per_second = 5 if env.get("NCCL_NVLS_ENABLE") == "0" else 20
        report(result={"size": 10**8, "seconds": 0.1 / gigabytes_per_second})


probe._run_program = act
probe._describe_runtime = lambda: {
    "torch": "2.5.1",
    "cuda": RUNTIME["cuda"],
    "built_for_nccl": RUNTIME["nccl"],
    "nccl": {"version": RUNTIME["nccl"]},
}
probe.main()
