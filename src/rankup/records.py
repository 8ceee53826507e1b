"""Dataclasses and structs to JSON data and back. Decoding checks every type, so it is safe on a peer's data.

The text of JSON is left to `json`, since msgspec refuses the lone surrogates that file names can hold.
"""

from __future__ import annotations

from typing import Any, TypeVar

import msgspec

T = TypeVar("T")
RecordError = msgspec.ValidationError


def encode(value: Any) -> Any:
    """Return `value` as the dicts, sequences and scalars that `json.dumps` takes."""
    return msgspec.to_builtins(value, str_keys=True)


def decode(kind: type[T], data: Any) -> T:
    """Build a `kind` from JSON data. Unknown keys are skipped: a later release may add some."""
    try:
        return msgspec.convert(data, kind, str_keys=True)
    except UnicodeError as error:
        raise RecordError(str(error)) from None
