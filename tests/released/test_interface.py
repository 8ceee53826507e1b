"""A program that follows the last release's manual keeps working.

The JSON of `status`, the events and the metrics are compared on a real job, in tests/live.
"""

import pytest

from tests.released.interface import interface
from tests.released.stored import LATEST, assert_holds, read_json

RELEASED = read_json(LATEST / "interface.json")


@pytest.mark.parametrize("part", RELEASED)
def test_nothing_is_gone_or_changed(part):
    assert_holds(interface()[part], RELEASED[part], part)
