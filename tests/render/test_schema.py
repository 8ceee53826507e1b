"""The published schema says what report.py says, and old reports stay readable."""

import dataclasses
import json
import types
import typing
from collections.abc import Mapping
from pathlib import Path

import jsonschema
import pytest

from rankup.render.files import SUFFIXES, format_json, write_report
from rankup.report import SCHEMA, Report
from tests.render.samples import broken_job

PUBLISHED = Path(__file__).parents[2] / "docs" / "report.schema.json"
# Written by the first release. Never regenerate it: add a file for each new schema number.
STORED = Path(__file__).parent / "fixtures" / "schema-1.json"
SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}


def derive_schema():
    definitions = {}

    def shape(kind):
        origin, arguments = typing.get_origin(kind), typing.get_args(kind)
        if kind is typing.Any:
            return {}
        if origin is typing.Literal:
            return {"enum": list(arguments)}
        if origin is tuple:
            return {"type": "array", "items": shape(arguments[0])}
        if origin is Mapping:
            return {"type": "object", "additionalProperties": shape(arguments[1])}
        if origin in (types.UnionType, typing.Union):
            return {"type": [SCALARS[each] for each in arguments]}
        if dataclasses.is_dataclass(kind):
            definitions[kind.__name__] = record(kind)
            return {"$ref": f"#/$defs/{kind.__name__}"}
        return {"type": SCALARS[kind]}

    def record(kind):
        fields, hints = dataclasses.fields(kind), typing.get_type_hints(kind)
        return {
            "type": "object",
            "required": [f.name for f in fields if f.default is f.default_factory is dataclasses.MISSING],
            "properties": {field.name: shape(hints[field.name]) for field in fields},
        }

    return {
        "type": "object",
        "required": ["schema", "status", "cause", "findings"],
        "properties": {"schema": {"const": SCHEMA}, "cause": shape(str), **record(Report)["properties"]},
        "$defs": definitions,
    }


@pytest.fixture
def schema():
    return json.loads(PUBLISHED.read_text())


def test_the_schema_matches_the_dataclasses_and_describes_every_field(schema):
    jsonschema.Draft202012Validator.check_schema(schema)
    for record in (schema, *schema["$defs"].values()):
        for field in record["properties"].values():
            assert field.pop("description")
    for key in ("$schema", "title", "description"):
        del schema[key]
    assert schema == derive_schema()


@pytest.mark.parametrize("report", [broken_job(), Report("explain", "ok")])
def test_a_written_report_is_valid_and_reads_back_equal(schema, report):
    data = json.loads(format_json(report))
    jsonschema.validate(data, schema)
    assert Report.from_dict(data) == report


def test_the_schema_refuses_a_wrong_value_but_not_a_new_key(schema):
    data = broken_job().to_dict()
    jsonschema.validate({**data, "added later": 1}, schema)
    data["findings"][0]["ranks"] = ["1"]
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(data, schema)


def leaves(data, path=()):
    if not isinstance(data, (dict, list)):
        return {(path, data)}
    items = data.items() if isinstance(data, dict) else enumerate(data)
    return {leaf for key, item in items for leaf in leaves(item, (*path, key))}


def test_a_report_of_schema_1_opens_whole_and_renders(tmp_path):
    stored = json.loads(STORED.read_text())
    report = Report.from_dict(stored)
    assert leaves(stored) - leaves(report.to_dict()) <= {(("schema",), 1)}
    for suffix in SUFFIXES:
        write_report(report, tmp_path / f"report{suffix}")
        assert stored["cause"] in (tmp_path / f"report{suffix}").read_text(encoding="utf-8")
