"""Reads fixtures/: a file for each cause, and one for the harmless lines.

[rule-name]
# The project, release and file that print the lines below
+ A line that the rule must match: the source's wording, with values of our own
  A further line of the same text, indented by two spaces
- A near miss, which holds one of the rule's phrases and fails one of its conditions
"""

from dataclasses import dataclass, field
from pathlib import Path

DIRECTORY = Path(__file__).with_name("fixtures")


@dataclass
class Fixture:
    file: str
    matches: list[str] = field(default_factory=list)
    near_misses: list[str] = field(default_factory=list)


def read_fixtures(path):
    fixtures = {}
    fixture, texts, has_source = Fixture(""), [], False
    for number, line in enumerate(path.read_text().splitlines(), 1):
        mark, text = line[:2], line[2:]
        if line.startswith("["):
            fixture = fixtures[line.strip("[]")] = Fixture(path.stem)
            has_source = False
        elif mark == "# ":
            has_source = True
        elif mark == "+ " and has_source:
            (texts := fixture.matches).append(text)
        elif mark == "- ":
            (texts := fixture.near_misses).append(text)
        elif mark == "  ":
            texts[-1] += f"\n{text}"
        elif line:
            raise ValueError(f"{path}:{number}: a line needs a mark, and a match needs its source above it")
    return fixtures


FIXTURES = {
    name: each for path in sorted(DIRECTORY.glob("*.txt")) for name, each in read_fixtures(path).items()
}
