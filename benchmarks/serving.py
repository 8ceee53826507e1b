"""Requests a second of real vLLM with a tiny model and two workers, with and without rankup, in turns.

    python -m benchmarks.serving [--rounds 7] [--seconds 3]

Run it as root from the repository's root, after `make .cache/serving/.done`.
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.hosts import Network
from tests.support.processes import RANKUP, Process
from tests.support.serving import ENVIRONMENT, FOR_THE_TINY_MODEL, READY, install_tiny_model

CLIENTS = """
import http.client, json, sys, time
from concurrent.futures import ThreadPoolExecutor

def client(_):
    connection, answered = http.client.HTTPConnection("127.0.0.1", 8000), 0
    body = json.dumps({"prompt": [1, 5], "max_tokens": 8, "ignore_eos": True})
    while time.monotonic() < began + float(sys.argv[1]):
        connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        assert json.load(connection.getresponse())["usage"]["completion_tokens"] == 8
        answered += 1
    return answered

began = time.monotonic()
print(sum(ThreadPoolExecutor(8).map(client, range(8))) / (time.monotonic() - began))
"""


def requests_a_second(host, seconds):
    # vLLM's workers spin for a second after their last request.
    time.sleep(1.2)
    return float(subprocess.check_output(host.command(sys.executable, "-c", CLIENTS, seconds)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=3)
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        network = stack.enter_context(contextlib.closing(Network(2, directory)))
        settings = {**install_tiny_model(directory), "OMP_NUM_THREADS": "1", "XDG_STATE_HOME": str(directory)}
        serve = (ENVIRONMENT / "bin/vllm", "serve", "model", "-tp", "2", *FOR_THE_TINY_MODEL)
        commands = {"vLLM alone": serve, "under rankup": (*RANKUP, "run", "--recover", "--", *serve)}
        hosts, servers = dict(zip(commands, network.hosts, strict=True)), []
        for name, host in hosts.items():
            env = {**settings, "VLLM_HOST_IP": host.address}
            servers.append(Process(commands[name], directory / host.name, host, env, directory))
            stack.callback(servers[-1].close)
        for server in servers:
            server.wait_for(READY)
        for host in hosts.values():
            requests_a_second(host, 1)
        rates = {name: [] for name in hosts}
        for number in range(options.rounds):
            for name in list(hosts)[:: -1 if number % 2 else 1]:
                rates[name].append(requests_a_second(hosts[name], options.seconds))
        assert "rankup:" not in servers[1].stderr, servers[1].stderr
    for name, each in rates.items():
        print(f"{name:13} {statistics.median(each):6.1f} requests/s ({min(each):.1f} to {max(each):.1f})")
    alone, watched = map(statistics.median, rates.values())
    print(f"ratio         {watched / alone:6.2f}")


if __name__ == "__main__":
    main()
