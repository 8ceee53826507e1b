"""What a cause means for recovery."""

import pytest

from rankup import causes
from rankup.causes import Cure


@pytest.mark.parametrize(
    ("cause", "cure"),
    [
        ("gpu-fault", Cure.NODE),
        ("launch-config", Cure.NONE),
        ("user-exception", Cure.RESTART),
        ("of-a-later-release", Cure.RESTART),
    ],
)
def test_a_cause_knows_its_cure(cause, cure):
    assert causes.of(cause).cure is cure


def test_a_symptom_neither_stops_recovery_nor_excludes_the_node_that_reports_it():
    symptoms = [cause for cause in causes.every() if cause.is_symptom]
    assert {"peer-exited", "collective-timeout"} <= {cause.id for cause in symptoms}
    assert {cause.cure for cause in symptoms} == {Cure.RESTART}


def test_an_unknown_cause_is_no_symptom():
    assert not causes.of("of-a-later-release").is_symptom
