"""What releases have written, and the ways to compare today's output with it. `record.py` made the files."""

import json
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

STORED = Path(__file__).parent
LATEST = STORED / "0.2.0"


def read_json(path):
    return json.loads(path.read_text())


def assert_holds(whole, part, where=""):
    """`whole` has every value of `part`. Later releases may add keys."""
    if isinstance(part, dict):
        for key, value in part.items():
            assert key in whole, f"{where}/{key} is gone"
            assert_holds(whole[key], value, f"{where}/{key}")
    elif isinstance(part, list):
        assert len(whole) == len(part), where
        for index, pair in enumerate(zip(whole, part, strict=True)):
            assert_holds(*pair, f"{where}/{index}")
    else:
        assert whole == part, where


def assert_has_keys(new, old, where=""):
    """`new` has every key of `old`, with a value of the same type or null."""
    if new is None or old is None:
        return
    assert _json_type(new) == _json_type(old), where
    if isinstance(old, dict):
        for key, value in old.items():
            assert key in new, f"{where}/{key} is gone"
            assert_has_keys(new[key], value, f"{where}/{key}")
    elif isinstance(old, list) and old:
        for each in new:
            assert_has_keys(each, old[0], where)


def _json_type(value):
    return float if type(value) is int else type(value)


def metric_labels(path):
    families = text_string_to_metric_families(path.read_text())
    return {each.name: each.labels for family in families for each in family.samples}
