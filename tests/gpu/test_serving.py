"""Real vLLM, whose workers call real NCCL past torch."""

import sysconfig

import pytest

from tests.gpu.simulator import Machine, every_link
from tests.serving.jobs.tiny_model import FAULTS
from tests.support.needs import need
from tests.support.serving import ENVIRONMENT, FOR_THE_TINY_MODEL, READY, completion, install_tiny_model

pytestmark = [pytest.mark.simulated, pytest.mark.one_torch, pytest.mark.serving, pytest.mark.timeout(900)]
# vLLM and what it needs, behind the CUDA build of torch.
PROGRAM = """#!{python}
import sys
sys.path += {packages!r}
if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main
    main()
"""


def test_a_server_whose_p2p_is_broken_starts_with_the_repair_and_its_hang_is_named(
    make_nodes, runs, start, statuses, tmp_path
):
    need((ENVIRONMENT / ".done").exists(), "run `make test-serving`")
    # Two of the GPUs have no part in the server.
    (host,) = make_nodes(Machine(4, swallowing=every_link(4), acs=True))
    packages = [str(next(ENVIRONMENT.glob("lib/*/site-packages"))), sysconfig.get_path("purelib")]
    (program := tmp_path / "vllm").write_text(PROGRAM.format(python=host.python, packages=packages))
    program.chmod(0o755)
    settings = {**install_tiny_model(tmp_path), "TINY_ON_GPU": "1", "VLLM_HOST_IP": host.address}
    command = (program, "serve", "model", "-tp", "2", *FOR_THE_TINY_MODEL)
    variables = (f"{name}={value}" for name, value in settings.items())
    node = runs.node("--stall-after=8", "--", *command, under=("env", *variables), host=host)
    node.wait_for("repaired")
    node.wait_for(READY)
    answer = start(*completion(5), host=host)
    assert (answer.wait(), '"token_ids"' in answer.stdout) == (0, True), answer.output
    status = statuses.until(host, lambda status: status["idle"])
    (repair,) = status["repairs"]
    assert (repair["cause"], repair["remedies"][0]["env"]) == ("p2p-hang", {"NCCL_P2P_DISABLE": "1"})
    assert "testing again" not in node.stderr

    # Rank 0's main thread is back at its queue, and another waits for the GPU.
    start(*completion(FAULTS["hang"]), host=host)
    reason = statuses.until(host, lambda status: status["state"] == "stalled")["reason"]
    assert (reason["cause"], reason["ranks"]) == ("rank-stalled", [1])
    assert "is in `look_up`" in reason["summary"]
