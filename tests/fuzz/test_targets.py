"""Keeps the targets working between runs of the fuzzer. What it finds goes here."""

import pickle

import pytest

from tests.explain.samples import OOM, raised, start_up
from tests.fuzz.targets import TARGETS

INPUTS = {
    "log": (start_up(2) + raised(OOM, 1)).encode(),
    "log without newlines": (start_up(2) + raised(OOM, 1)).replace("\n", "").encode(),
    "pickle": pickle.dumps({"entries": [(1, "a")]}, 2)[2:],
    "heartbeat": b'{"kind":"events","body":{"type":"Heartbeat","completed":{"3":7}}}',
    "endless wait": b'{"kind":"events","body":{"type":"Heartbeat","waits":{"longest":1e999}}}',
    "bytes": bytes(range(256)),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", INPUTS)
def test_a_parser_keeps_its_promise(target, name):
    TARGETS[target](INPUTS[name])
