"""A process's variables as they are now. /proc has only those that it started with, under its title."""

from __future__ import annotations

import contextlib
import mmap
import os
import struct
from collections.abc import Iterator
from pathlib import Path

_SECTION, _SYMBOL, _SEGMENT = (
    struct.Struct("<4xI16xQQI20x"),
    struct.Struct("<I2xHQ8x"),
    struct.Struct("<I12xQ32x"),
)
_DYNSYM, _LOAD = 11, 1
_MOST, _PAGE = 4096, mmap.PAGESIZE


def read(pid: int) -> dict[str, str]:
    """From its memory, which needs the permission of ptrace. Raises OSError; empty if they are not found."""
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:

        def pointer(address: int) -> int:
            return int.from_bytes(os.pread(memory.fileno(), 8, address), "little")

        for address in _addresses_of_environ(pid):
            if table := pointer(address):
                found: dict[str, str] = {}
                for index in range(_MOST):
                    if not (entry := pointer(table + 8 * index)):
                        return found
                    text = os.pread(memory.fileno(), _PAGE, entry).partition(b"\0")[0]
                    name, _, value = os.fsdecode(text).partition("=")
                    found[name] = value
    return {}


def _addresses_of_environ(pid: int) -> Iterator[int]:
    """The C library's variable, or the program's copy of it, which then is the one in use."""
    program, starts = os.readlink(f"/proc/{pid}/exe"), dict[str, int]()
    for row in os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes()).splitlines():
        span, *_, path = row.split(maxsplit=5)
        if path == program or os.path.basename(path).startswith(("libc.so", "libc-2.", "ld-musl")):
            starts.setdefault(path, int(span.partition("-")[0], 16))
    for path in sorted(starts, key=lambda path: path != program):
        with contextlib.suppress(OSError, ValueError, IndexError, struct.error):
            if offset := _offset_of_environ(f"/proc/{pid}/root{path}"):
                yield starts[path] + offset


def _offset_of_environ(path: str) -> int:
    """From where a 64-bit ELF file is loaded. 0 if it does not define the symbol."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as elf:
        segments_at, sections_at, segment_count, section_count = struct.unpack_from("<32xQQ8xH2xH", elf)
        segments = _SEGMENT.iter_unpack(elf[segments_at : segments_at + segment_count * _SEGMENT.size])
        first = min(address for kind, address in segments if kind == _LOAD) & -_PAGE
        sections = list(_SECTION.iter_unpack(elf[sections_at : sections_at + section_count * _SECTION.size]))
        for kind, start, size, link in sections:
            for name, section, address in _SYMBOL.iter_unpack(
                elf[start : start + size] if kind == _DYNSYM else b""
            ):
                at = sections[link][1] + name
                if section and elf[at : at + 10].partition(b"\0")[0] in (b"environ", b"__environ"):
                    return int(address - first)
    return 0
