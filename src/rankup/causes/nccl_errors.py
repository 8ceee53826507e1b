"""Advice for an error of NCCL that no cause accounts for."""

import re
from collections.abc import Iterator

from rankup.causes.advice import Facts, confirm, fix, start_up_tests, without_cumem, workaround
from rankup.causes.exceptions import own_request
from rankup.causes.nccl_parts import for_its_part
from rankup.causes.releases import another_release
from rankup.report import Remedy

_PAST_THE_START = r", in \w*(?:backward|grad_sync|clip_grad|optimizer_step|save_checkpoint|update_weights)"


def for_nccl_error(facts: Facts) -> Iterator[Remedy]:
    has_warning = facts.says("NCCL WARN") or facts.shows("NCCL WARN")
    of_its_part = for_its_part(facts)
    tried = {name for each in of_its_part for name in each.env}
    usual = [each for each in _usual_cures(facts) if not tried.intersection(each.env)]
    has_a_better_lead = facts.shows("(?:Cuda|HIP) failure") or _named_setting(facts)
    if (has_warning or facts.shows("internal.?error")) and not has_a_better_lead:
        usual.insert(0, another_release(facts))
    elif has_a_better_lead or facts.shows("nccl"):
        usual.insert(2, another_release(facts))
    place = 1 if _named_setting(facts) else 0
    usual[place:place] = of_its_part
    # With the warning at hand, a rerun would show nothing new.
    tried_first = 4 if has_warning else 1
    yield from own_request(facts) if has_warning else ()
    yield from usual[:tried_first]
    if has_warning:
        yield confirm(
            "Search NCCL's issues for the warning, and read the source around the line that prints it."
        )
    elif not facts.in_force({"NCCL_DEBUG": "INFO"}):
        start = "mpirun -n 1 -x NCCL_DEBUG=INFO <program>" if facts.launcher == "mpirun" else ""
        yield confirm(
            "Rerun with NCCL's own log, first with one rank, which rules out the network and P2P. "
            "The first 'NCCL WARN' line names the cause.",
            NCCL_DEBUG="INFO",
            command=(start or "<the job's command>") + " 2>&1 | tee job.log; rankup explain job.log",
        )
    else:
        yield confirm(
            "NCCL's log is on, but its first 'NCCL WARN' line is not here. Read all nodes' logs, whole.",
            command="rankup explain <every node's log>",
        )
    yield from usual[tried_first:]
    yield confirm(
        "If nccl-tests work on this machine, check that the job loads the same library as they do.",
        command="LD_DEBUG=libs <the job's command> 2>&1 | grep 'init.*nccl'",
    )


def _named_setting(facts: Facts) -> str:
    """A variable that NCCL's own words are about."""
    named = re.search(
        r"\bNCCL_(?!DEBUG|ERROR|CHECK|ASYNC|BLOCKING)[A-Z\d_]{3,40}\b(?!\(|=(?!\S* \(expected))",
        facts.message,
    )
    return named[0] if named else ""


def _usual_cures(facts: Facts) -> Iterator[Remedy]:
    """By the class of the error, the likeliest first."""
    if setting := _named_setting(facts):
        yield fix(f"NCCL's warning is about {setting}. Unset it, or correct it, on every node.")
    if facts.says("invalid.?usage"):
        yield fix(
            "'Invalid usage' is most often two ranks on one GPU. Each must call torch.cuda.set_device with "
            "its LOCAL_RANK, and a node must have no more ranks than GPUs.",
            command=facts.gpu_tools.visible,
        )
    elif facts.on_amd and facts.shows("cannot be performed in the present state"):
        yield fix(
            "RCCL's kernels may need PCIe atomics, which a slot behind the chipset or a virtual machine "
            "lacks. Give the GPUs the CPU's own lanes, or go back to an older RCCL.",
            command="sudo dmesg | grep -i 'atomic'",
        )
    elif facts.shows("unhandled.?cuda.?error") and (facts.progressed or facts.shows(_PAST_THE_START)):
        yield fix(
            "Once a job is under way, this is most often NCCL finding the GPU full as it opens a connection. "
            "Leave it room: a smaller batch, or torch.cuda.empty_cache() before that call."
        )
        yield from without_cumem(facts)
    elif facts.at_start and facts.shows("unhandled.?cuda.?error|(?:Cuda|HIP) failure"):
        if facts.platform == "slurm" and facts.launcher in ("", "mpirun"):
            yield fix(
                "If Slurm gives each task only its own GPU, as with --gpus-per-task, NCCL cannot reach the "
                "others. Use --gpus-per-node, and pick the GPU by SLURM_LOCALID."
            )
        without_p2p = [] if facts.several_hosts else start_up_tests(facts)[:1]
        # An engine may turn cuMem off for itself alone, and both ends of a connection must agree.
        with_engine = facts.shows("vllm|sglang") and not facts.serves
        yield from without_cumem(facts) + without_p2p if with_engine else without_p2p + without_cumem(facts)
        if facts.has_nvls and "GeForce" not in facts.gpu:
            yield workaround(
                "On a machine with NVSwitch, try without NVLink SHARP, which needs a sound fabric manager.",
                NCCL_NVLS_ENABLE="0",
                cost="somewhat slower all-reduce",
            )
        yield confirm("See that the GPUs have free memory.", command=facts.gpu_tools.users)
    elif facts.at_start and facts.shows("(?:system|internal).?error"):
        shm = fix(
            "In a container, /dev/shm is often too small: give it --shm-size=8g or --ipc=host.",
            command="df -h /dev/shm",
        )
        # P2P fails with an error of CUDA's, or hangs.
        first, *others = sorted(start_up_tests(facts), key=lambda each: "NCCL_P2P_DISABLE" in each.env)
        node = workaround(
            "If the same job has run before, one node's network is probably broken. Run without the node "
            "that fails first.",
            cost="that node",
        )
        if facts.shows("internal.?error"):  # a system call that fails, as on /dev/shm, is a system error
            plugins = workaround(
                "Try without NCCL's plugins, which may be of another release or for another network.",
                NCCL_NET_PLUGIN="none",
                NCCL_TUNER_PLUGIN="none",
                cost="their network",
            )
            yield from (first, plugins, *others, shm)
        else:
            yield from (first, node, shm, *others) if facts.several_hosts else (shm, first, *others)
