"""A real Kubernetes control plane, in a network namespace that has only a loopback."""

import http.client
import json
import os
import secrets
import socket
import subprocess
from pathlib import Path

from tests.support.hosts import Namespaces
from tests.support.processes import Process, eventually

PROGRAMS = Path(__file__).parents[2] / ".cache/kubernetes/bin"
# A node that stops renewing its lease is unreachable after this many seconds, in place of 50.
# Its pods are evicted a second later, in place of 300.
NODE_GRACE = 15


class ControlPlane:
    def __init__(self, directory):
        self._directory, self._namespaces, self._processes = directory, Namespaces(), []
        self._socket = directory / "api"
        self._env = {"KUBECONFIG": str(directory / "config"), "HOME": str(directory)}

    def start(self):
        directory, token = self._directory, secrets.token_hex(16)
        self._namespaces.sh(f"ip link set lo up; openssl genrsa -out {directory}/key 2048")
        (directory / "tokens").write_text(f"{token},admin,admin,system:masters\n")
        self.kubectl("config set-cluster test --server=https://127.0.0.1:6443 --insecure-skip-tls-verify")
        self.kubectl(f"config set-credentials admin --token={token}")
        self.kubectl("config set-context test --cluster=test --user=admin")
        self.kubectl("config use-context test")
        self._start("etcd --data-dir=etcd")
        self._start(
            "kube-apiserver --etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1 --cert-dir=certs "
            "--advertise-address=192.0.2.1 --endpoint-reconciler-type=none --token-auth-file=tokens "
            "--service-account-key-file=key --service-account-signing-key-file=key "
            "--service-account-issuer=test --default-unreachable-toleration-seconds=1"
        )
        # The tests' own process is outside the namespace.
        self._start(f"kubectl proxy --unix-socket={self._socket}")
        eventually(self._socket.exists, "kubectl's proxy")
        needed = ("/readyz", "/api/v1/namespaces/kube-node-lease")
        eventually(lambda: all(self._ask("GET", path)[0] == 200 for path in needed), "the API server")
        common = "--kubeconfig=config --leader-elect=false --secure-port=0"
        periods = f"--node-monitor-grace-period={NODE_GRACE}s --pvclaimbinder-sync-period=1s"
        self._start(f"kube-controller-manager {common} {periods}")
        self._start(f"kube-scheduler {common}")

    def kubectl(self, words):
        argv = self._namespaces.command(PROGRAMS / "kubectl", *words.split())
        done = subprocess.run(argv, env={**os.environ, **self._env}, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    def request(self, method, path, body=None):
        """The object, or None if it does not exist."""
        status, answer = self._ask(method, path, body)
        assert status < 300 or (status == 404 and method != "POST"), answer
        return None if status == 404 else json.loads(answer)

    def close(self):
        for process in self._processes:
            process.close()
        self._namespaces.close()

    def _start(self, words):
        name, *flags = words.split()
        argv, output = [PROGRAMS / name, *flags], self._directory / name
        self._processes.append(Process(argv, output, self._namespaces, self._env, self._directory))

    def _ask(self, method, path, body=None):
        kind = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
        connection = http.client.HTTPConnection("localhost")
        with socket.socket(socket.AF_UNIX) as connection.sock:
            connection.sock.connect(str(self._socket))
            connection.request(method, path, body and json.dumps(body), {"Content-Type": kind})
            response = connection.getresponse()
            return response.status, response.read()
