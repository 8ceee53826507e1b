import json
import time

from tests.support.processes import RANKUP, eventually


class Statuses:
    """`rankup status` on a test host, which other tests' jobs cannot be seen from."""

    def __init__(self, start):
        self._start = start

    def run(self, host, *words):
        process = self._start(*RANKUP, "status", *words, host=host)
        process.wait()
        return process

    def until(self, host, condition, *words):
        def answer():
            process = self.run(host, "--json", *words)
            if process.wait() == 0 and condition(status := json.loads(process.stdout)):
                return status
            time.sleep(0.3)  # Asking without a pause would take a whole core from the job.
            return None

        return eventually(answer, "that status", timeout=120)
