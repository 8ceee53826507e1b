"""vLLM's own server, engine, executor and groups, with two workers on CPUs."""

import json

import pytest

from tests.serving.jobs.tiny_model import FAULTS
from tests.support.attaching import attach, attach_once_stalled
from tests.support.serving import FOR_THE_TINY_MODEL, READY, completion, from_the_manual, install_tiny_model

pytestmark = [pytest.mark.serving, pytest.mark.usefixtures("installed"), pytest.mark.timeout(600)]


@pytest.fixture
def serve(runs, tmp_path):
    settings = install_tiny_model(tmp_path)

    def start_server(host, *flags, words=(), **env):
        command = (*from_the_manual("vllm serve"), *FOR_THE_TINY_MODEL, *words)
        return runs.node(*flags, *command, host=host, env={**settings, "VLLM_HOST_IP": host.address, **env})

    return start_server


@pytest.fixture
def tokens(start):
    def ask(host):
        process = start(*completion(5), host=host)
        assert process.wait() == 0, process.output
        return json.loads(process.stdout)["choices"][0]["token_ids"]

    return ask


def test_it_is_idle_and_then_hangs_until_its_own_timeout(make_hosts, serve, tokens, start, runs, statuses):
    (host,) = make_hosts(1)
    node = serve(host, "--stall-after=4", VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS="25")
    node.wait_for(READY)
    assert len(tokens(host)) == 5
    status = statuses.until(host, lambda status: status["idle"])
    assert [(each["rank"], each["idle"]) for each in status["ranks"]] == [(0, True), (1, True)]
    assert "idle" in attach(start, node, "--seconds=5", host=host)["facts"]
    assert "no progress" not in node.stderr.partition(READY)[2]

    start(*completion(FAULTS["hang"]), host=host)
    (finding,) = attach_once_stalled(start, node, host=host)["findings"]
    assert (finding["cause"], finding["ranks"]) == ("rank-stalled", [1])
    assert runs.root_cause(node) == ("rank-stalled", [1])
    assert "rank 1 on node0 is in `look_up`" in runs.report(node)["findings"][0]["summary"]


def test_a_killed_worker_is_named(make_hosts, serve, start, runs):
    (host,) = make_hosts(1)
    node = serve(host, "--no-check")
    node.wait_for(READY)
    start(*completion(FAULTS["kill"]), host=host)
    assert runs.root_cause(node) == ("job-killed", [1])


def test_an_exception_on_the_second_node_restarts_the_server(make_hosts, serve, tokens, start, runs):
    hosts = make_hosts(2)
    place = ("--nnodes=2", f"--master-addr={hosts[0].address}")
    first = serve(hosts[0], "--recover", words=place)
    second = serve(hosts[1], "--recover", words=(*place, "--node-rank=1", "--headless"))
    first.wait_for(READY)
    before = tokens(hosts[0])
    # vLLM only logs it, and rank 0 would wait for 300 s.
    start(*completion(FAULTS["raise"]), host=hosts[0])
    first.wait_for("restarting after a failure")
    first.wait_for(READY, times=2)
    assert tokens(hosts[0]) == before
    first.popen.terminate()
    attempt = runs.report(second)["attempts"][0]
    assert (attempt["cause"], attempt["ranks"], attempt["hosts"]) == ("user-exception", [1], ["node1"])
    assert "ValueError: bad sampling parameter" in attempt["summary"]
