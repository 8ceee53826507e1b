"""Bytes in any encoding, as UTF-8 in blocks of whole lines."""

from __future__ import annotations

import codecs
import json
from collections.abc import Iterator

from rankup.ingest.sources import LimitError, Source

BLOCK = 1 << 20
MAX_LINE = 16 << 20

# Bell, backspace, tab, line ends and escape are what terminals leave in text, and file systems leave zeros.
_CONTROLS = bytes(set(range(32)) - set(b"\0\a\b\t\n\v\f\r\x1b"))
_BINARY_FORMATS = (b"\x7fELF", b"%PDF", b"\x89PNG")
_BYTE_ORDER_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


def _encoding(head: bytes) -> str:
    """UTF-8, -16 or -32, by the rule for JSON: a byte-order mark, or the zeros of the first character."""
    return "utf-8" if head.startswith(bytes(4)) else json.detect_encoding(head)


def is_text(head: bytes) -> bool:
    """Whether a file that begins so is text."""
    if head.startswith(_BYTE_ORDER_MARKS):
        return True
    controls = len(head) - len(head.translate(None, _CONTROLS))
    return controls <= 1 + len(head.replace(b"\0", b"")) * 0.03 and not head.startswith(_BINARY_FORMATS)


def blocks(source: Source) -> Iterator[bytes]:
    """Blocks of about `BLOCK` bytes that end where a line does. A progress bar's return ends one too."""
    encoding = _encoding(source.head)
    decoder = None if encoding.startswith("utf-8") else codecs.getincrementaldecoder(encoding)("replace")
    pieces: list[bytes] = []
    size = unbroken = 0
    while data := source.read(BLOCK):
        if decoder:
            data = decoder.decode(data).encode()
        end = data.rfind(b"\n") + 1 or data.rfind(b"\r") + 1
        unbroken = len(data) - end + (0 if end else unbroken)
        if unbroken > MAX_LINE:
            raise LimitError(f"{source.name} has a line of over {MAX_LINE >> 20} MiB, so it is no text log")
        size += len(data)
        if end and size >= BLOCK:
            yield b"".join([*pieces, memoryview(data)[:end]])
            pieces, size = [data[end:]], len(data) - end
        else:
            pieces.append(data)
    if size:
        yield b"".join(pieces)
