"""docs/architecture.md agrees with the code. `python -m tests.test_architecture` prints its tables anew."""

import re
from pathlib import Path

from rankup.agent.rank_state import RANK
from rankup.job.attempts import ATTEMPT
from rankup.job.nodes import NODE

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/architecture.md"


def with_current_tables(text):
    for each in (ATTEMPT, NODE, RANK):
        before, start, rest = text.partition(f"<!-- {each.name} -->\n")
        text = f"{before}{start}\n{each.markdown()}\n\n{rest[rest.index('<!-- end -->') :]}"
    return text


def test_the_tables_of_states_are_current():
    assert PAGE.read_text() == with_current_tables(PAGE.read_text()), "run python -m tests.test_architecture"


def test_every_file_that_it_names_exists():
    names = re.findall(r"`(\w+/[\w/]+\.py)`", PAGE.read_text())
    assert names
    assert [
        name for name in names if not ((ROOT / "src/rankup" / name).exists() or (ROOT / name).exists())
    ] == []


if __name__ == "__main__":
    PAGE.write_text(with_current_tables(PAGE.read_text()))
