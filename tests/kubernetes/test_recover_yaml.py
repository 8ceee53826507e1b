"""examples/recover.yaml, applied as it is, with a job that resumes from its checkpoint."""

import os
import secrets
import signal
import sysconfig
import time
from pathlib import Path

import pytest

from tests.kubernetes.control_plane import PROGRAMS, ControlPlane
from tests.kubernetes.kubelets import Kubelets
from tests.support.hosts import why_no_namespaces
from tests.support.needs import need
from tests.support.processes import PATIENCE
from tests.support.runs import RESUMING_JOB
from tests.support.training import STEPS, undisturbed

pytestmark = pytest.mark.timeout(600)
MANIFEST = Path(__file__).parents[2] / "examples/recover.yaml"
TRAIN = f"import runpy, sys\nsys.argv[1:] = ['{STEPS}']\nrunpy.run_path('{RESUMING_JOB}')\n"
STRUCK_AT = 12


class Job:
    """It pauses at one step, where a test strikes it."""

    def __init__(self, api, namespace, kubelets, training):
        self._api, self._namespace, self._kubelets, self._training = api, namespace, kubelets, training

    def pods(self, index):
        return [each for each in self._kubelets.containers if each.index == index]

    def exit_codes(self, index):
        return [each.exit_code for each in self.pods(index)]

    def paused(self, index):
        """The pod and its rank's process, once the spare is ready too."""
        self.wait_until(lambda: all(map(self.pods, range(3))))
        self.pods(2)[0].process.wait_for("waiting for a place")
        ranks = [self._training.paused(self.pods(each)[0].process, STRUCK_AT) for each in (0, 1)]
        return self.pods(index)[0], ranks[index]

    def go_on(self):
        self._training.go_on(STRUCK_AT)

    def cut_power(self, pod):
        self._kubelets.cut_power(pod.host)

    def declare_dead(self, pod):
        self._api.kubectl(f"taint node {pod.host.name} node.kubernetes.io/out-of-service=dead:NoExecute")

    def evict(self, pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.pod}}
        self._api.request("POST", f"{self._path(pod)}/eviction", eviction)

    def is_terminating(self, pod):
        return "deletionTimestamp" in self._api.request("GET", self._path(pod))["metadata"]

    def conditions(self):
        job = self._api.request("GET", f"/apis/batch/v1/namespaces/{self._namespace}/jobs/train")
        return {each["type"]: each["reason"] for each in job["status"].get("conditions", ())}

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, self.output()
            time.sleep(0.5)

    def ending(self):
        self.wait_until(lambda: {"Complete", "Failed"} & set(self.conditions()))
        return self.conditions()

    def assert_completes(self):
        assert "Complete" in self.ending(), self.output()
        output = self.pods(0)[-1].process.stdout
        assert "trains from step 10" in output
        assert undisturbed(STEPS, 2) in output

    def output(self):
        events = self._api.request("GET", f"/api/v1/namespaces/{self._namespace}/events")["items"]
        pods = (
            f"--- {each.pod}: {each.exit_code}\n{each.process.output}" for each in self._kubelets.containers
        )
        return "\n".join([*(each["message"] for each in events), *pods])

    def _path(self, pod):
        return f"/api/v1/namespaces/{self._namespace}/pods/{pod.pod}"


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    need(not why_no_namespaces(), why_no_namespaces())
    need(PROGRAMS.exists(), "make test-kubernetes installs the control plane")
    plane = ControlPlane(tmp_path_factory.mktemp("kubernetes"))
    try:
        plane.start()
        yield plane
    finally:
        plane.close()


@pytest.fixture
def job(api, make_hosts, start, training, tmp_path, monkeypatch):
    """Three pods on four nodes."""
    monkeypatch.setenv("PATH", f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}")
    (tmp_path / "train.py").write_text(TRAIN)
    training.pause_at(STRUCK_AT)
    name = f"test-{secrets.token_hex(4)}"
    api.request("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
    access, size = {"accessModes": ["ReadWriteMany"]}, {"storage": "1Gi"}
    volume = {**access, "capacity": size, "hostPath": {"path": str(tmp_path)}}
    claim = {**access, "resources": {"requests": size}, "volumeName": name}
    api.request("POST", "/api/v1/persistentvolumes", {"metadata": {"name": name}, "spec": volume})
    claims = f"/api/v1/namespaces/{name}/persistentvolumeclaims"
    api.request("POST", claims, {"metadata": {"name": "checkpoints"}, "spec": claim})
    kubelets = Kubelets(api, name, make_hosts(4), start)
    try:
        api.kubectl(f"-n {name} create secret generic rankup --from-literal=token={secrets.token_hex(16)}")
        api.kubectl(f"-n {name} apply -f {MANIFEST}")
        yield Job(api, name, kubelets, training)
    finally:
        kubelets.close()
        api.kubectl(f"-n {name} delete jobs,pods --all --force --wait=false")


def test_a_crash_is_recovered_within_the_pods(job):
    _, rank = job.paused(1)
    os.kill(rank, signal.SIGSEGV)
    job.go_on()
    job.assert_completes()
    assert [len(job.pods(index)) for index in range(3)] == [1, 1, 1]


def test_a_container_that_is_killed_and_one_that_asks_for_a_requeue_start_again(job):
    pod, _ = job.paused(0)
    # As the kernel does to a container that is out of memory.
    pod.process.popen.kill()
    pod.host.kill_processes()
    job.go_on()
    job.assert_completes()
    assert (job.exit_codes(0), job.exit_codes(1)[0]) == ([137, 0], 75)


def test_an_eviction_stops_all_pods_and_they_start_again(job):
    pod, _ = job.paused(1)
    job.evict(pod)
    job.wait_until(lambda: pod.exit_code is not None)
    job.go_on()
    job.assert_completes()
    assert (job.exit_codes(0), pod.exit_code) == ([143, 0], 143)


def test_the_spare_replaces_a_dead_node_that_nobody_removes(job):
    pod, _ = job.paused(1)
    job.cut_power(pod)
    job.go_on()
    job.wait_until(lambda: "SuccessCriteriaMet" in job.conditions())
    assert "rank 1 of 2 trains from step 10" in job.pods(2)[0].process.stdout
    job.declare_dead(pod)
    job.assert_completes()
    assert job.exit_codes(0) == [0]


def test_a_dead_node_0_is_replaced_once_it_is_out_of_service(job):
    pod, _ = job.paused(0)
    job.cut_power(pod)
    job.go_on()
    job.wait_until(lambda: job.is_terminating(pod))
    assert job.pods(0) == [pod]
    job.declare_dead(pod)
    job.assert_completes()
    # It has found the new node 0 by name, and has not waited for the old one.
    assert job.exit_codes(1)[0] == 75


def test_an_exception_that_always_recurs_fails_the_job(job, tmp_path):
    (tmp_path / f"raise-{STRUCK_AT}").touch()
    job.go_on()
    assert job.ending().get("Failed") == "PodFailurePolicy", job.output()
    assert [len(job.pods(index)) for index in range(3)] == [1, 1, 1]
    assert "Stopping: the same failure at the same place" in job.output()
