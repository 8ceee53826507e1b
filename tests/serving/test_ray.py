"""Ray Train, on a cluster of two test hosts that is up before the job and outlives it."""

import json
import os
import re
import secrets
import shutil
import tempfile

import psutil
import pytest

from tests.support.hosts import Network, why_no_namespaces
from tests.support.needs import need
from tests.support.processes import RANKUP, eventually
from tests.support.serving import ENVIRONMENT, from_the_manual

pytestmark = [pytest.mark.serving, pytest.mark.usefixtures("installed")]
SECRET = "hunter2-hunter2"
# Ray reaps its workers at once.
KEEPS_STATUSES = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (6, 15)


@pytest.fixture(scope="module")
def settings():
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        yield {
            "RAY_TMPDIR": directory,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_USAGE_STATS_ENABLED": "0",
        }


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, settings):
    need(not why_no_namespaces(), why_no_namespaces())
    need((ENVIRONMENT / ".done").exists(), "run `make test-serving`")
    network = Network(2, tmp_path_factory.mktemp("network"))
    # Only the workers have the secret.
    variables = " ".join(f"{name}={value}" for name, value in {**settings, "DATA_API_KEY": SECRET}.items())
    head = network.hosts[0]
    try:
        for host in network.hosts:
            role = "--head --include-dashboard=false" if host is head else f"--address={head.address}:6379"
            size = "--num-cpus=1 --object-store-memory=100000000"
            command = f"{ENVIRONMENT}/bin/ray start {role} --node-ip-address={host.address} {size}"
            host.sh(f"{variables} OMP_NUM_THREADS=1 {command} >> {settings['RAY_TMPDIR']}/start.log 2>&1")
        yield network.hosts
    finally:
        network.close()


@pytest.fixture
def env(cluster, settings, jobs, tmp_path):
    shutil.copy(jobs / "ray_train.py", tmp_path / "driver.py")
    return {**settings, "RAY_ADDRESS": f"{cluster[0].address}:6379"}


@pytest.fixture
def train(runs, cluster, env):
    def start_driver(*flags, words):
        return runs.node(
            "--no-check", *flags, *from_the_manual("driver.py"), *words, host=cluster[0], env=env
        )

    return start_driver


def satellites(cluster):
    pids = {pid for host in cluster for pid in host.processes()}
    processes = (each.info for each in psutil.process_iter(["pid", "cmdline"]))
    return [
        each
        for each in processes
        if each["pid"] in pids and "rankup.agent.satellite" in (each["cmdline"] or ())
    ]


def test_a_healthy_job_hears_nothing_of_rankup_and_leaves_nothing_behind(
    train, runs, cluster, statuses, tmp_path
):
    node = train("--recover", "--metrics-file=job.prom", words=["none"])
    both = {(0, "running"), (1, "running")}
    status = statuses.until(
        cluster[0], lambda status: {(r["rank"], r["state"]) for r in status["ranks"]} == both
    )
    assert {each["host"] for each in status["ranks"]} == {"node0", "node1"}
    assert len(satellites(cluster)) == 2
    series = [f'host="{each["host"]}",rank="{each["rank"]}"' for each in status["ranks"]]
    eventually(lambda: all(each in (tmp_path / "job.prom").read_text() for each in series), "the metrics")
    assert (node.wait(), runs.report(node)["warnings"]) == (0, []), node.output
    assert "rankup" not in node.stderr
    eventually(lambda: not satellites(cluster), "the satellites to end")


@pytest.mark.parametrize(
    ("fault", "cause", "says"),
    [
        ("kill", "job-killed" if KEEPS_STATUSES else "process-crashed", "was killed"),
        ("raise", "user-exception", "ValueError: corrupt sample at <DATA_API_KEY>"),
        ("hang", "rank-stalled", "is in `load_batch`, driver.py"),
    ],
)
def test_a_fault_is_named_with_its_rank_and_host(train, runs, tmp_path, fault, cause, says):
    node = train("--recover", "--stall-after=5", "--kill-after=20", words=[fault])
    report = runs.report(node)
    (finding,) = report["findings"]
    assert (finding["cause"], finding["ranks"]) == (cause, [1]), node.output
    assert finding["hosts"] == [(tmp_path / "fault-host").read_text()]
    assert says in finding["summary"]
    assert len(report["attempts"]) == 1


def test_ray_restarts_its_own_workers_after_a_hang(train, runs):
    node = train("--stall-after=5", "--kill-after=20", words=["hang", "1"])
    assert node.wait() == 0, node.output
    assert ("rank-stalled", [1]) in [(each["cause"], each["ranks"]) for each in runs.report(node)["warnings"]]


def test_actors_are_idle_between_calls_and_a_hang_is_named_in_its_world(
    runs, cluster, env, jobs, statuses, tmp_path
):
    # As under `ray job submit`.
    submitted = json.dumps({"runtime_env": {"env_vars": {"PYTHONPATH": str(tmp_path)}}, "metadata": {}})
    command = ("--no-check", "--stall-after=4", "--", "python", jobs / "ray_actors.py")
    node = runs.node(*command, host=cluster[0], env={**env, "RAY_JOB_CONFIG_JSON_ENV_VAR": submitted})
    node.wait_for("the engine's port is")
    world = "ray-" + re.search(r"port is (\d+)", node.stdout)[1]
    status = statuses.until(cluster[0], lambda status: status["idle"] and len(status["ranks"]) == 4)
    assert [each["rank"] for each in status["ranks"] if each["world"] == world] == [0, 1]
    (tmp_path / "go").touch()
    node.wait_for(f"In world {world}: Rank 0 holds up the job.")
    assert "is in `generate`" in node.stderr


def test_attach_finds_the_workers_of_each_host(start, cluster, env, tmp_path):
    start("python", "driver.py", "hang", host=cluster[0], env=env)
    eventually((tmp_path / "fault-host").exists, "the hang")
    for host in cluster:
        process = start(*RANKUP, "attach", f"--report={host.name}.json", host=host)
        assert process.wait() == 1, process.output
    explained = start(*RANKUP, "explain", "--json", "node0.json", "node1.json")
    explained.wait()
    (finding,) = json.loads(explained.stdout)["findings"]
    assert (finding["cause"], finding["ranks"]) == ("rank-stalled", [1])
    assert "is in `load_batch`" in finding["summary"]


def test_a_driver_that_starts_ray_itself(make_hosts, runs, jobs, settings):
    (host,) = make_hosts(1)
    env = {**settings, "RAY_TMPDIR": f"{settings['RAY_TMPDIR']}/own", "DATA_API_KEY": SECRET}
    node = runs.node("--no-check", "--", "python", jobs / "ray_train.py", "raise", host=host, env=env)
    assert runs.root_cause(node) == ("user-exception", [1])
    assert host.processes() == []
