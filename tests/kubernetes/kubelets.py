"""Stands in for each node's kubelet, and for the cluster's DNS. A real kubelet would change the machine.

It runs a pod's command on a test host, and writes the pod's status. It decides nothing: which pod goes
where, and what becomes of one that has ended, is up to the control plane. There is no image and no volume.
"""

import base64
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime, timezone

from tests.support.processes import Process

LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"
RESOURCES = {"cpu": "64", "memory": "512Gi", "pods": "110", "nvidia.com/gpu": "8"}


@dataclass
class Container:
    pod: str
    index: int
    host: object
    process: Process
    exit_code: int | None = None
    is_stopping: bool = False


class Kubelets:
    def __init__(self, api, namespace, hosts, start):
        # In order of their start.
        self.containers = []
        self._api, self._hosts, self._start = api, {host.name: host for host in hosts}, start
        self._namespace = f"/api/v1/namespaces/{namespace}"
        self._powered, self._records, self._closed = set(self._hosts), {}, threading.Event()
        for name in self._hosts:
            ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": _now()}
            status = {"capacity": RESOURCES, "allocatable": RESOURCES, "conditions": [ready]}
            api.request("POST", "/api/v1/nodes", {"metadata": {"name": name}, "status": status})
            api.request("POST", LEASES, {"metadata": {"name": name}, "spec": {"holderIdentity": name}})
        self._loop = ThreadPoolExecutor(1).submit(self._run)

    def cut_power(self, host):
        self._powered = self._powered - {host.name}
        host.lose_power()

    def close(self):
        self._closed.set()
        self._loop.result()
        for name in self._hosts:
            self._api.request("DELETE", f"/api/v1/nodes/{name}")
            self._api.request("DELETE", f"{LEASES}/{name}")

    def _run(self):
        while not self._closed.wait(0.5):
            for name in self._powered:
                self._api.request("PATCH", f"{LEASES}/{name}", {"spec": {"renewTime": _now()}})
            pods = self._api.request("GET", f"{self._namespace}/pods")["items"]
            for pod in pods:
                if pod["spec"].get("nodeName") in self._powered:
                    self._sync(pod)
            self._publish_names(pods)

    def _sync(self, pod):
        name, is_deleted = pod["metadata"]["name"], "deletionTimestamp" in pod["metadata"]
        container = next((each for each in self.containers if each.pod == name), None)
        if pod["status"]["phase"] in ("Succeeded", "Failed"):
            if is_deleted:
                self._api.request("DELETE", f"{self._namespace}/pods/{name}?gracePeriodSeconds=0")
        elif not container and is_deleted:
            self._set_status(pod, "Failed", {"waiting": {}})
        elif not container:
            self.containers.append(self._launch(pod))
            self._set_status(pod, "Running", {"running": {}})
        elif (status := container.process.popen.poll()) is not None:
            container.host.kill_processes()
            container.exit_code = 128 - status if status < 0 else status
            ending = {"exitCode": container.exit_code, "finishedAt": _now()}
            self._set_status(
                pod, "Failed" if status else "Succeeded", {"running": None, "terminated": ending}
            )
        elif is_deleted and not container.is_stopping:
            container.is_stopping = True
            container.process.popen.terminate()

    def _launch(self, pod):
        (spec,), host = pod["spec"]["containers"], self._hosts[pod["spec"]["nodeName"]]
        env = {each["name"]: self._value(pod, each) for each in spec["env"]}
        argv = [re.sub(r"\$\((\w+)\)", lambda name: env[name[1]], word) for word in spec["command"]]
        # A pod takes all of a node's GPUs, so it can have the host's name and address to itself.
        host.sh(f"hostname {pod['spec']['hostname']}")
        host.resolve(pod["spec"]["hostname"], host.address)
        process = self._start(*argv, host=host, env={**env, "KUBERNETES_SERVICE_HOST": "127.0.0.1"})
        return Container(pod["metadata"]["name"], int(env["JOB_COMPLETION_INDEX"]), host, process)

    def _value(self, pod, variable):
        source = variable["valueFrom"]
        if secret := source.get("secretKeyRef"):
            data = self._api.request("GET", f"{self._namespace}/secrets/{secret['name']}")["data"]
            return base64.b64decode(data[secret["key"]]).decode()
        kind, key = re.fullmatch(r"metadata\.(\w+)\['(.*)'\]", source["fieldRef"]["fieldPath"]).groups()
        return pod["metadata"][kind][key]

    def _set_status(self, pod, phase, state):
        container = {"name": pod["spec"]["containers"][0]["name"], "state": state}
        status = {"phase": phase, "containerStatuses": [container]}
        path = f"{self._namespace}/pods/{pod['metadata']['name']}/status"
        self._api.request("PATCH", path, {"status": status})

    def _publish_names(self, pods):
        """As a headless Service does: a pod has a name only while it runs."""
        records = {
            "{hostname}.{subdomain}".format(**pod["spec"]): self._hosts[pod["spec"]["nodeName"]].address
            for pod in pods
            if pod["status"]["phase"] == "Running"
        }
        if records != self._records:
            self._records = records
            for host in self._hosts.values():
                own = [
                    line for line in host.hosts_file.read_text().splitlines() if "." not in line.split()[1]
                ]
                lines = [*own, *(f"{address} {name}" for name, address in records.items())]
                # It is never empty, since a rank may be reading it.
                with host.hosts_file.open("r+") as file:
                    file.write("\n".join([*lines, ""]))
                    file.truncate()


def _now():
    return datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
