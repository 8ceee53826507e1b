"""Fuzzes one target, from seeds that the catalogue and the tests' samples give. It is no part of CI.

pip install atheris
python -m tests.fuzz unwrapping -max_total_time=60
"""

import pickle
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["rankup"]):
    import rankup.diagnose.dumps
    import rankup.diagnose.logs.report
    import rankup.ingest.files  # noqa: F401
    from rankup import causes
    from tests.explain import samples
    from tests.fuzz.targets import TARGETS


def seeds(name):
    if name == "pickles":
        dump = {
            "entries": [{"seq": 1 << 40, "sizes": [(2, 3)], "state": "done", "p2p": False, "ms": 0.5}] * 2
        }
        return [pickle.dumps(dump, protocol)[2:] for protocol in (2, 4)]
    texts = [rule.example for cause in causes.every() for rule in cause.rules]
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
        atheris.Setup([sys.argv[0], corpus, "-timeout=5", *flags], TARGETS[name])
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
