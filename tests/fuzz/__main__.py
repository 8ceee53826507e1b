"""Fuzzes one target, from seeds that the catalogue and the tests' samples give. It is no part of CI.

pip install atheris
python -m tests.fuzz unwrapping -max_total_time=60
"""

import pickle
import re
import sys
import tempfile
from pathlib import Path
from random import Random

import atheris

with atheris.instrument_imports(include=["rankup"]):
    import rankup.diagnose.dumps
    import rankup.diagnose.logs.report
    import rankup.ingest.files  # noqa: F401
    from rankup.agent.agent import ACTIONS, EVENTS
    from rankup.control import messages
    from rankup.control.framing import HEADER
    from rankup.job.events import NodeEvent
    from rankup.job.spec import JobSpec, Node
    from tests.causes.fixture import FIXTURES
    from tests.coordinator.model import RECOVER, Job
    from tests.explain import samples
    from tests.fuzz.targets import TARGETS

ODD_VALUES = (
    rb'0 -1 1e999 1e-999 99999999999999999999999 0.5 "" "\ud800" "\u0000" null true [] {} [[0,0,0]]'.split()
)


def control_frames():
    """One of each kind that a job with faults sends, and those of the rendezvous."""
    job = Job(Random(1), spares=1, **RECOVER)
    job.at(15, job.machines[2].fail)
    job.at(35, job.machines[1].stick)
    kinds = {type(each.what): each.what for each in job.run().node_0.entries}.values()
    frames = [(EVENTS if isinstance(each, NodeEvent) else ACTIONS).pack(each) for each in kinds]
    frames += [
        messages.GREETING.pack(messages.Greeting(3, "0.3.0", "ab", "cd")),
        messages.OPENING.pack(
            messages.Hello("node1", JobSpec(2, master_port=29500), "ab", addresses=("::1",))
        ),
        messages.REPLY.pack(messages.Welcome((Node("node0"), Node("node1", "::1")), "ab", (), 4242)),
        messages.LINK.pack(messages.Beat(3)),
        messages.CLUSTER.pack(messages.Share(1, {"survey": [1.5, None]})),
    ]
    return [frame[HEADER.size :] for frame in frames]


def change_a_value(data, most, seed):
    """Changed bytes are seldom JSON any more, so most changes keep to that."""
    random = Random(seed)
    values = list(re.finditer(rb'(?<=[:,\[])(-?[\d.]+|"[^"]*"(?!:)|true|false|null|\[[^\[\]]*\])', data))
    if not values or random.random() < 0.2:
        return atheris.Mutate(data, most)
    old, new = random.choice(values), random.choice([*ODD_VALUES, random.choice(values)[0]])
    return (data[: old.start()] + new + data[old.end() :])[:most]


def seeds(name):
    if name == "pickles":
        dump = {
            "entries": [{"seq": 1 << 40, "sizes": [(2, 3)], "state": "done", "p2p": False, "ms": 0.5}] * 2
        }
        return [pickle.dumps(dump, protocol)[2:] for protocol in (2, 4)]
    if name == "control":
        return control_frames()
    texts = [text for fixture in FIXTURES.values() for text in fixture.matches]
    texts += [samples.start_up(2), samples.torchrun_summary(1), samples.timed_out(1, 9), samples.STEPS]
    texts += [
        '{"log": "a &gt; b\\n"}',
        "(Worker pid=3, ip=10.0.0.1) [1,0]<stdout>: 3: gpu1: $ export NCCL_A=1",
    ]
    return [form.encode() for text in texts for form in (text, text.replace("\n", " "))]


def main(name, *flags):
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds(name)):
            Path(corpus, str(number)).write_bytes(seed)
        options = {"custom_mutator": change_a_value} if name == "control" else {}
        atheris.Setup([sys.argv[0], corpus, "-timeout=5", *flags], TARGETS[name], **options)
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
