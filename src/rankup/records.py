"""Dataclasses to JSON data and back. Decoding checks every type, so it is safe on data from a peer."""

from __future__ import annotations

import dataclasses
import functools
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

T = TypeVar("T")


class RecordError(ValueError):
    """The data does not have the shape of the record."""


def encode(value: Any) -> Any:
    """Return `value` as the dicts, lists and scalars that `json.dumps` takes."""
    if dataclasses.is_dataclass(value):
        return {field.name: encode(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        return [encode(item) for item in value]
    return value


def decode(kind: type[T], data: Any) -> T:
    """Build a `kind` from JSON data. Unknown keys are skipped: a later release may add some."""
    return typing.cast(T, _decode(kind, data, getattr(kind, "__name__", "value")))


def _decode(kind: Any, data: Any, where: str) -> Any:
    if kind is Any:
        return data
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        if data is None and type(None) in arguments:
            return None
        (inner,) = (argument for argument in arguments if argument is not type(None))
        return _decode(inner, data, where)
    if origin is Literal:
        if data in arguments:
            return data
    elif origin is tuple:
        if isinstance(data, list):
            kinds = (arguments[0],) * len(data) if arguments[-1] is Ellipsis else arguments
            if len(kinds) == len(data):
                return tuple(_decode(each, item, where) for each, item in zip(kinds, data, strict=True))
    elif origin is list:
        if isinstance(data, list):
            return [_decode(arguments[0], item, where) for item in data]
    elif origin in (dict, Mapping):
        if isinstance(data, dict):
            return {key: _decode(arguments[1], item, where) for key, item in data.items()}
    elif isinstance(kind, type) and dataclasses.is_dataclass(kind):
        if isinstance(data, dict):
            return _decode_fields(kind, data, where)
    elif type(data) is kind:
        return data
    elif kind is float and type(data) is int and abs(data) < 2**63:
        return float(data)
    raise RecordError(f"{where} cannot be {data!r:.60}")


def _decode_fields(kind: type, data: dict[str, Any], where: str) -> Any:
    hints = _hints(kind)
    values = {name: _decode(hints[name], data[name], f"{where}.{name}") for name in hints if name in data}
    try:
        return kind(**values)
    except (TypeError, ValueError) as error:
        raise RecordError(f"{where}: {error}") from None


@functools.cache
def _hints(kind: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(kind)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}
