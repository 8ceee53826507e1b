"""Where torch's options keep their operation, root and `asyncOp`, so that the core can read them there.

Through their attributes that takes a microsecond, as long as all the rest of a repeated call. No layout of
torch's is assumed: a field's place is where memory follows it through several values. A type for which there
is no such place is left out, and its calls are not repeated.
"""

from __future__ import annotations

import ctypes
from typing import Any

from torch._C import _distributed_c10d as c10d

_TYPES = [
    c10d.AllgatherOptions,
    c10d.AllreduceOptions,
    c10d.AllToAllOptions,
    c10d.BarrierOptions,
    c10d.BroadcastOptions,
    c10d.GatherOptions,
    c10d.ReduceOptions,
    c10d.ReduceScatterOptions,
    c10d.ScatterOptions,
]
_FIELDS: dict[str, tuple[Any, list[Any]]] = {
    "reduceOp": (ctypes.c_uint8, [c10d.ReduceOp.MAX, c10d.ReduceOp.SUM, c10d.ReduceOp.BXOR]),
    "rootRank": (ctypes.c_int64, [1, 0, 2**40 + 3]),
    "asyncOp": (ctypes.c_uint8, [True, False, True]),
}
_MOST_BYTES = 128
_ABSENT = -1


def offsets() -> dict[type, tuple[int, ...]]:
    """For each type, those of the three fields in its C++ object."""
    found: dict[type, tuple[int, ...]] = {}
    for kind in _TYPES:
        if kind.__mro__[-2].__name__ == "pybind11_object":
            places = [_offset(kind(), name) if hasattr(kind, name) else _ABSENT for name in _FIELDS]
            if None not in places:
                found[kind] = tuple(place for place in places if place is not None)
    return found


def _offset(options: object, name: str) -> int | None:
    # An instance of pybind11 begins with a pointer to its C++ object.
    start = ctypes.c_size_t.from_address(id(options) + object.__basicsize__).value
    field, values = _FIELDS[name]

    def follows(offset: int, value: Any) -> bool:
        setattr(options, name, value)
        return bool(field.from_address(start + offset).value == int(value))

    candidates = range(0, _MOST_BYTES, ctypes.sizeof(field))
    return next((offset for offset in candidates if all(follows(offset, value) for value in values)), None)
