"""The tables of exceptions, against the libraries' own wording.

exceptions.txt has the format of fixtures/. A section's name is a few words that its row's cure holds.
"""

import re
from pathlib import Path

import pytest

from rankup.causes.exception_kinds import BROAD_KINDS, KINDS
from tests.causes.fixture import read_fixtures
from tests.explain.samples import explained, raised

SECTIONS = read_fixtures(Path(__file__).with_name("exceptions.txt"))
MESSAGES = [(words, message) for words, section in SECTIONS.items() for message in section.matches]
PATTERNS = [pattern for pattern, _ in (*KINDS, *BROAD_KINDS)]


def as_logged(message):
    """A shell or a native library prints its error with no traceback."""
    is_exception = re.match(r"[\w.]+\.\w+:|[A-Z]\w*Error:|Exception:", message)
    return raised(message) if is_exception else f"{message}\n"


def first_fit(message):
    return next((pattern for pattern in PATTERNS if re.search(pattern, message, re.IGNORECASE)), None)


@pytest.mark.parametrize(("words", "message"), MESSAGES, ids=[words for words, _ in MESSAGES])
def test_an_error_gets_the_cure_of_its_kind_first(words, message):
    assert words in explained(as_logged(message)).findings[0].remedies[0].summary


def test_every_row_is_the_first_fit_of_some_error():
    fitted = {first_fit(message) for _, message in MESSAGES}
    assert [pattern for pattern in PATTERNS if pattern not in fitted] == []
