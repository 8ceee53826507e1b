"""Bytes in any encoding, as UTF-8 in blocks of whole lines."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator

from rankup.logs.sources import LimitError, Source

BLOCK = 1 << 20
MAX_LINE = 16 << 20

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Bell, backspace, tab, line ends and escape are what terminals leave in text.
_CONTROLS = bytes(set(range(32)) - set(b"\a\b\t\n\v\f\r\x1b"))


def _wide_encoding(head: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) * 0.35 and min(even, odd) < len(head) * 0.05:
        return "utf-16-be" if even > odd else "utf-16-le"
    return ""


def is_text(head: bytes) -> bool:
    """Whether a file that begins so is text. Runs of zeros do not count: network file systems leave them."""
    if encoding := _wide_encoding(head):
        head = head.decode(encoding, "replace").encode()
    sample = re.sub(rb"\0{16,}", b"", head)
    controls = len(sample) - len(sample.translate(None, _CONTROLS))
    return controls <= 1 + len(sample) * 0.03 and not head.startswith((b"\x7fELF", b"%PDF", b"\x89PNG"))


def blocks(source: Source) -> Iterator[bytes]:
    """Blocks of about `BLOCK` bytes that end where a line does. A progress bar's return ends one too."""
    encoding = _wide_encoding(source.head)
    decoder = codecs.getincrementaldecoder(encoding)("replace") if encoding else None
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
