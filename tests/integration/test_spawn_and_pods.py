import json
from pathlib import Path

import pytest
import yaml

from tests.integration.outcomes import JOBS, assert_outcome, every_case, fault, options
from tests.support.processes import RANKUP, free_port

pytestmark = pytest.mark.integration
SPAWN = ("--", "python", JOBS / "with_spawn.py")


@every_case
def test_mp_spawn(runs, case):
    node = runs.node(*options(case), *SPAWN, f"--dist-url=tcp://127.0.0.1:{free_port()}", env=fault(case))
    assert_outcome(case, runs, node)


def test_mp_spawn_trains_through_its_one_open_port(make_hosts, runs):
    hosts = make_hosts(2)
    for host in hosts:
        host.allow_inbound_only(23456)
    words = (*SPAWN, "--dist-url", "tcp://node0:23456", "--world-size", 2, "--rank")
    nodes = [runs.node(*words, rank, host=host) for rank, host in enumerate(hosts)]
    for node in nodes:
        assert runs.report(node)["status"] == "repaired", node.output
        assert "trained on rankup" in node.stdout


@pytest.mark.parametrize("operator", ["KubeDL", "PyTorchJob"])
def test_pods_need_no_flags(make_hosts, runs, start, operator):
    """The hosts are real; the variables are those that each operator documents."""
    pods = []
    for rank, host in enumerate(make_hosts(2)):
        env = {"MASTER_ADDR": "node0" if rank else "localhost", "MASTER_PORT": "23456"}
        if operator == "PyTorchJob":
            env |= {f"PET_{name}": value for name, value in env.items()}
            env |= {"PET_NNODES": "2", "PET_NODE_RANK": str(rank), "PET_NPROC_PER_NODE": "1"}
        env |= {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "RANK": str(rank), "WORLD_SIZE": "2"}
        pods.append({"host": host, "env": env})
    checks = [start(*RANKUP, "check", "--json", **pod) for pod in pods]
    assert [check.wait() for check in checks] == [0, 0], checks[0].output
    assert [host["name"] for host in json.loads(checks[0].stdout)["hosts"]] == ["node0", "node1"]
    assert_outcome("healthy", runs, *(runs.node(JOBS / "plain.py", **pod) for pod in pods))


def test_the_example_job_gets_a_new_pod_for_75(make_hosts, start, tmp_path):
    """The pod's command runs on a test host. `make test-kubernetes` shows that the policy is obeyed."""
    _, job = yaml.safe_load_all((Path(__file__).parents[2] / "examples/recover.yaml").read_text())
    (container,), (host,) = job["spec"]["template"]["spec"]["containers"], make_hosts(1)
    (rule,) = [each for each in job["spec"]["podFailurePolicy"]["rules"] if each["action"] == "FailJob"]
    (tmp_path / "train.py").touch()
    host.resolve("train-0.train", host.address)
    line = " ".join(container["command"]).replace("$(JOB_COMPLETION_INDEX)", "0").replace("=gpu", "=1")
    # Its peer never comes.
    pod = start(*RANKUP, "run", "--join-timeout=1", *line.split()[2:], host=host)
    codes = rule["onExitCodes"]
    assert (codes["containerName"], codes["operator"], pod.wait()) == (container["name"], "NotIn", 75)
    assert 75 in codes["values"]
