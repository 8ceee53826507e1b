import json
import re
from pathlib import Path

import pytest

from rankup import causes
from rankup.causes import Facts, advise, reference
from rankup.causes.releases import KNOWN_FAULTS
from rankup.cli.main import main
from rankup.errors import UsageError
from rankup.postmortem import explain_text
from tests.explain.samples import timed_out


def told(cause, **facts):
    return "\n".join(
        f"{each.summary} {each.command} {dict(each.env)}" for each in advise(cause, Facts(**facts))
    )


@pytest.mark.parametrize("cause", causes.every(), ids=lambda cause: cause.id)
def test_every_cause_has_a_way_to_confirm_a_workaround_and_a_fix(cause):
    for variant in {"", *(rule.variant for rule in cause.rules)}:
        remedies = advise(cause.id, Facts(variant=variant))
        kinds = {remedy.kind for remedy in remedies}
        assert kinds >= {"confirm", "workaround"}, variant
        assert "fix" in kinds or cause.id == "insufficient-evidence"
        assert all(remedy.cost for remedy in remedies if remedy.kind == "workaround")
    assert set(cause.explains) <= {each.id for each in causes.every()}


@pytest.mark.parametrize(
    ("cause", "facts", "has", "lacks"),
    [
        ("port-in-use", {"port": 29511, "launcher": "accelerate"}, "--main_process_port 29512", "29500"),
        ("shm-exhausted", {"platform": "kubernetes"}, "emptyDir", "docker run"),
        ("shm-exhausted", {"platform": "docker", "size": 10 << 30}, "--shm-size=20g", "emptyDir"),
        ("shm-exhausted", {"backend": "gloo"}, "/dev/shm", "NCCL_SHM_DISABLE"),
        ("memlock-limit", {"platform": "slurm"}, "slurmd", "docker run"),
        (
            "wrong-interface",
            {"backend": "gloo", "good_interface": "ens5"},
            "'GLOO_SOCKET_IFNAME': 'ens5'",
            "NCCL_",
        ),
        ("ib-config", {"nccl_version": "2.18.1"}, "'NCCL_IB_GID_INDEX'", "unset"),
        ("ib-config", {"nccl_version": "2.21.5"}, "unset", "'NCCL_IB_GID_INDEX'"),
        ("ib-config", {"said": "ibrc.cpp:329: ibv_modify_qp failed"}, "NVSHMEM_HCA_LIST", "NCCL_"),
        ("ib-config", {"said": "rdma_endpoint.cpp:263] Failed to modify QP"}, "MC_GID_INDEX", "NCCL_"),
        ("memlock-limit", {"said": "ib_md.c:300 UCX  ERROR ibv_reg_mr failed"}, "'UCX_TLS': '^ib'", "NCCL_"),
        ("memlock-limit", {"said": "gloo/transport/ibverbs/buffer.cc: ibv_reg_mr"}, "memlock", "NCCL_"),
        ("ib-config", {"said": "Unable to create ah.\nNCCL INFO Init"}, "NVSHMEM_HCA_LIST", "NCCL_"),
        ("memlock-limit", {"said": "UCX  ERROR ibv_reg_mr failed\nNCCL WARN"}, "NCCL_IB_DISABLE", "UCX_"),
        ("job-killed", {"variant": "interrupted", "frameworks": frozenset({"vllm"})}, "again", "checkpoint"),
        ("port-in-use", {"variant": "own-port"}, "LOCAL_RANK", "29500"),
        ("collective-timeout", {"variant": "serving"}, "worker's log", "if rank == 0"),
        ("rank-stalled", {"frameworks": frozenset({"vllm"})}, "VLLM_EXECUTE_MODEL_TIMEOUT", "data loader"),
        ("rank-stalled", {"frameworks": frozenset({"sglang"})}, "--watchdog-timeout", "init_process_group"),
        ("invalid-device", {"variant": "ray"}, "VLLM_HOST_IP", "torchrun"),
        ("p2p-unsupported", {"said": "hipIpcGetMemHandle failed"}, "amd-smi", "nvidia-smi"),
        ("insufficient-evidence", {"said": "NCCL WARN something new"}, "newer NCCL", "'NCCL_DEBUG'"),
        ("p2p-limit", {"nccl_version": "2.4.8"}, "'NCCL_P2P_LEVEL': '1'", "PIX"),
        ("p2p-unsupported", {"nccl_version": "2.14.3"}, "NCCL_P2P_DISABLE", "CUMEM"),
    ],
)
def test_advice_fits_the_facts(cause, facts, has, lacks):
    assert has in told(cause, **facts)
    assert lacks not in told(cause, **facts)


STACKS = {
    "amd": (
        {"vendor": "amd", "nccl_version": "2.20.5"},
        "nvidia|NVIDIA|GeForce|CUMEM|CUDA_LAUNCH|CUDA_VISIBLE",
    ),
    "server": ({"frameworks": frozenset({"vllm"})}, r"torchrun|[cC]heckpoint|if rank == 0|DataLoader|nproc"),
    "another server": (
        {"frameworks": frozenset({"tensorrt_llm"}), "launcher": "mpirun"},
        r"torchrun|[cC]heckpoint|DataLoader|--enforce-eager|--gpu-memory-utilization",
    ),
    "jax": ({"frameworks": frozenset({"jax"})}, "torchrun --"),
    "ray": ({"launcher": "ray", "frameworks": frozenset({"verl", "vllm"})}, "torchrun --"),
}
# These arise only on NVIDIA's GPUs, or only from a script that trains.
NOT_ON = {
    "amd": {"fabric-manager", "slow-rank"},
    "server": {
        "collective-mismatch",
        "model-mismatch",
        "non-finite",
        "launcher-ssh",
        "slow-rank",
        "data-corruption",
        "not-resumed",
        "checkpoint-damaged",
    },
    "ray": {"launcher-ssh"},
    "jax": {"launcher-ssh"},
}
NOT_ON["another server"] = NOT_ON["server"]


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("said", ["NCCL error: unhandled cuda error", "Segmentation fault"])
def test_no_remedy_is_for_another_stack(stack, said):
    facts, foreign = STACKS[stack]
    strays = {
        (cause.id, variant, found[0])
        for cause in causes.every()
        for variant in {"", *(rule.variant for rule in cause.rules)} - {"nvshmem", "loader", "local-rank"}
        if cause.id not in NOT_ON[stack]
        and (found := re.search(foreign, told(cause.id, variant=variant, said=said, **facts)))
    }
    assert strays == set()


def test_a_port_that_is_down_is_met_with_the_cable_before_the_settings():
    assert "cable" in advise("ib-link-error", Facts(variant="port-down"))[0].summary


def test_a_job_that_ran_under_rankup_is_not_told_to():
    assert "rankup run" in told("collective-timeout")
    for cause in causes.every():
        for variant in {"", *(rule.variant for rule in cause.rules)}:
            advice = told(cause.id, variant=variant, under_rankup=True)
            assert "rankup run" not in advice
            assert "<pid>" not in advice


@pytest.mark.parametrize("under_rankup", [False, True])
def test_nor_is_it_told_to_by_its_log(under_rankup):
    (finding,) = explain_text({"job.log": timed_out(0, 9)}, under_rankup=under_rankup).findings
    assert any("rankup run" in each.command for each in finding.remedies) != under_rankup


def test_known_faults_are_in_the_order_of_their_cures_and_name_real_causes():
    cures = [tuple(map(int, fault.cured.split("."))) for fault in KNOWN_FAULTS]
    assert cures == sorted(cures)
    assert {cause for fault in KNOWN_FAULTS for cause in fault.causes} <= {each.id for each in causes.every()}


def test_a_fact_stays_one_word_in_a_command():
    assert "nc -vz -w 5 'a; touch b' 29500" in told("master-unreachable", address="a; touch b", port=29500)


def test_a_misspelt_id_gets_a_suggestion():
    with pytest.raises(UsageError, match="did you mean p2p-hang"):
        causes.get("p2p-hung")


def test_the_docs_page_is_the_generated_one():
    page = Path(__file__).parents[2] / "docs" / "causes.md"
    assert page.read_text() == reference.page(causes.every()), (
        "run: rankup causes --markdown > docs/causes.md"
    )


def test_the_command_lists_and_describes(capsys):
    assert main(["causes"]) == 0
    listing = capsys.readouterr().out
    assert all(cause.id in listing for cause in causes.every())
    assert main(["causes", "p2p-hang"]) == 0
    assert "export NCCL_P2P_DISABLE=1" in capsys.readouterr().out
    assert main(["causes", "p2p-hang", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["remedies"][0]["env"] == {"NCCL_P2P_DISABLE": "1"}
    assert main(["causes", "nonsense"]) == 2
    assert "there is no cause 'nonsense'" in capsys.readouterr().err
