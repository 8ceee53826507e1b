"""A name means one thing."""

import ast
from collections import defaultdict
from pathlib import Path

import rankup


def test_no_class_name_is_defined_twice():
    """A rank's messages are left out: they are always written as `protocol.Name`."""
    package = Path(rankup.__file__).parent
    places = defaultdict(list)
    for path in {*package.rglob("*.py"), *package.rglob("*.pyi")} - {package / "inprocess/protocol.py"}:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                places[node.name].append(f"{path.relative_to(package)}:{node.lineno}")
    assert "Report" in places
    assert {name: found for name, found in places.items() if len(found) > 1} == {}
