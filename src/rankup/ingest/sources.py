"""Paths, directories, streams and archives, as named streams of uncompressed bytes."""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import re
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any, cast

from rankup.errors import UsageError

# Text logs shrink 10 to 50 times. Only what is past both of these limits is refused.
FREE_EXPANSION = 256 << 20
MAX_RATIO = 500
MAX_DEPTH = 4
MAX_MEMBERS = 100_000
MAX_DIRECTORY_DEPTH = 100
MAX_DIRECTORY_ENTRIES = 500_000
HEAD = 8192

# What lies beside logs in a project's directory. Source code and notes are full of error texts.
_NOT_LOGS = re.compile(
    r"\.(?:pyc?|ipynb|sh|sbatch|c|cc|cpp|cu|h|hpp|md|rst|html|ya?ml|toml|so"
    r"|pth?|ckpt|bin|safetensors|distcp|np[yz]|parquet|arrow|png|jpg|pdf)$"
    r"|\brankup-errors\.txt$",  # rankup's own tracebacks are not the job's
    re.IGNORECASE,
)

Input = str | os.PathLike[str] | IO[bytes]


class LimitError(UsageError):
    """The input is beyond a stated limit."""


class Source:
    """One stream of bytes. `head` is its beginning, which `read` also returns."""

    def __init__(self, name: str, read: Callable[[int], bytes]) -> None:
        self.name = name
        self.damage = ""
        self._read = read
        self.head = b""
        while len(self.head) < HEAD and (more := self._read_what_is_left(HEAD - len(self.head))):
            self.head += more
        self._unread = self.head

    def read(self, size: int = -1) -> bytes:
        """At most `size` bytes; none at the end."""
        size = size if size >= 0 else 1 << 20
        if not self._unread:
            return self._read_what_is_left(size)
        data, self._unread = self._unread[:size], self._unread[size:]
        return data

    def _read_what_is_left(self, size: int) -> bytes:
        # A log that was cut off in mid-archive is still worth reading up to the cut.
        if not self.damage:
            try:
                return self._read(size)
            except UsageError:
                raise
            except Exception as error:  # each decompressor has errors of its own
                self.damage = _reason(error)
        return b""

    def put_back(self, data: bytes) -> None:
        """Make `read` return `data` first."""
        self._unread = data + self._unread


@dataclass
class _Meter:
    """Compares what one input expands to with what has been read of it."""

    name: str
    raw: int = 0
    expanded: int = 0
    members: int = 0

    def expanding(self, read: Callable[[int], bytes]) -> Callable[[int], bytes]:
        def metered(size: int) -> bytes:
            data = read(size)
            self.expanded += len(data)
            if self.expanded > max(FREE_EXPANSION, MAX_RATIO * self.raw):
                raise LimitError(
                    f"{self.name} expands to over {MAX_RATIO} times its size and over "
                    f"{FREE_EXPANSION >> 20} MiB; if it really is a log, unpack it first"
                )
            return data

        return metered

    def count_member(self) -> None:
        self.members += 1
        if self.members > MAX_MEMBERS:
            raise LimitError(f"{self.name} holds more than {MAX_MEMBERS:,} files; unpack the logs first")


class Inputs:
    """Iterates over the sources in what the user gave. `skipped` says what was left out, and why."""

    def __init__(self, inputs: tuple[Input, ...], progress: Callable[..., None] | None = None) -> None:
        self.skipped: dict[str, str] = {}
        self._given = inputs
        self._progress = progress
        self._done = 0
        self._entries = 0
        self._total: int | None = 0
        self._listed: dict[object, tuple[Input, bool]] = {}
        for each in inputs:
            self._list(each)

    @property
    def names(self) -> list[str]:
        """Of the paths that were given."""
        return [os.fspath(each) for each in self._given if isinstance(each, (str, os.PathLike))]

    def __iter__(self) -> Iterator[Source]:
        for each, named in self._listed.values():
            if not isinstance(each, str):
                stream = cast("IO[bytes]", getattr(each, "buffer", each))
                name = getattr(stream, "name", None)
                yield from self._open(name if isinstance(name, str) else "<stream>", stream)
                continue
            try:
                with open(each, "rb") as stream:
                    yield from self._open(each, stream)
            except OSError as error:
                if named:
                    raise UsageError(f"cannot read {each}: {_reason(error)}") from None
                self.skipped[each] = _reason(error)

    def _list(self, given: Input) -> None:
        if not isinstance(given, (str, os.PathLike)):
            if not hasattr(given, "read"):
                raise TypeError(f"expected a path or a binary stream, not {type(given).__name__}")
            self._listed[id(given)] = (given, True)
            self._total = None
            return
        path = os.fspath(given)
        try:
            status = os.stat(path)
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot read {path:.200}: {_reason(error)}") from None
        if not stat.S_ISDIR(status.st_mode):
            self._list_file(path, status, named=True)
            return
        for file in self._files_in(path):
            with contextlib.suppress(OSError):  # a dangling link
                if stat.S_ISREG((status := os.stat(file)).st_mode):
                    self._list_file(file, status, named=False)

    def _files_in(self, top: str) -> list[str]:
        files: list[str] = []
        directories = [(top, 0)]
        while directories:
            directory, depth = directories.pop()
            if depth > MAX_DIRECTORY_DEPTH:
                raise LimitError(
                    f"{top} has directories nested more than {MAX_DIRECTORY_DEPTH} deep; name the logs' own"
                )
            try:
                with os.scandir(directory) as listing:
                    entries = list(itertools.islice(listing, MAX_DIRECTORY_ENTRIES + 1))
            except OSError as error:
                self.skipped[directory] = _reason(error)
                continue
            self._entries += len(entries)
            if self._entries > MAX_DIRECTORY_ENTRIES:
                raise LimitError(
                    f"{top} holds more than {MAX_DIRECTORY_ENTRIES:,} entries; name the logs' own"
                )
            entries = [each for each in entries if _may_be_log(each.name)]
            inner = {each.path for each in entries if each.is_dir(follow_symlinks=False)}
            files += sorted((each.path for each in entries if each.path not in inner), key=_reading_order)
            directories += [(path, depth + 1) for path in sorted(inner, reverse=True)]
        return files

    def _list_file(self, path: str, status: os.stat_result, *, named: bool) -> None:
        identity = (status.st_dev, status.st_ino) if status.st_ino else path
        if identity not in self._listed:
            self._listed[identity] = (path, named)
            known = self._total is not None and stat.S_ISREG(status.st_mode)
            self._total = (self._total or 0) + status.st_size if known else None

    def _open(self, name: str, stream: IO[bytes]) -> Iterator[Source]:
        meter = _Meter(name)

        def read(size: int) -> bytes:
            data = stream.read(size)
            if isinstance(data, str):
                data = data.encode(errors="replace")
            meter.raw += len(data)
            self._done += len(data)
            if self._progress:
                self._progress(self._done, self._total, name)
            return data

        yield from self._unpack(Source(name, read), meter, 0)

    def _unpack(self, source: Source, meter: _Meter, depth: int) -> Iterator[Source]:
        if depth > MAX_DEPTH:
            raise LimitError(f"{meter.name} has archives nested more than {MAX_DEPTH} deep")
        if decompress := _decompressor(source):
            inner = Source(source.name, meter.expanding(decompress))
            yield from self._unpack(inner, meter, depth + 1)
        elif source.head.startswith((b"PK\3\4", b"PK\5\6")):
            yield from self._unpack_members(source, _zip_members(source, meter), meter, depth)
        elif source.head[257:263] in (b"ustar\0", b"ustar "):
            yield from self._unpack_members(source, _tar_members(source, meter), meter, depth)
        else:
            yield source
        if source.damage:
            self.skipped[source.name] = f"damaged or cut short ({source.damage})"

    def _unpack_members(
        self, archive: Source, members: Iterator[Source], meter: _Meter, depth: int
    ) -> Iterator[Source]:
        try:
            for member in members:
                yield from self._unpack(member, meter, depth + 1)
        except UsageError:
            raise
        except Exception as error:  # zipfile and tarfile raise a dozen kinds on a damaged archive
            archive.damage = _reason(error)


class _Peekable(io.RawIOBase):
    """A source as a file that has no name, so that only its content says how it is compressed."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def readable(self) -> bool:
        return True

    def peek(self, size: int) -> bytes:
        return self._source.head[:size]

    def readinto(self, buffer: Any) -> int:
        data = self._source.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _decompressor(source: Source) -> Callable[[int], bytes] | None:
    """What reads `source` uncompressed, if it is compressed."""
    if source.head.isascii():
        return None  # and the import, which takes as long as a small log, is spared
    import xopen

    packed: Any = _Peekable(source)
    stream: Any = xopen.xopen(packed, "rb", threads=0)
    done = 0

    def read(size: int) -> bytes:
        # A read that meets the cut of an archive loses what it had, so each is small beside what was read.
        nonlocal done
        data: bytes = stream.read1(min(size, max(16, done >> 10)))
        done += len(data)
        return data

    return None if stream is packed else read


def _zip_members(source: Source, meter: _Meter) -> Iterator[Source]:
    import shutil
    import tempfile
    import zipfile

    # A zip's index is at its end, and a pipe or an outer archive cannot seek.
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(source, copy)
        with zipfile.ZipFile(copy) as archive:
            for member in sorted(archive.infolist(), key=lambda each: _reading_order(each.filename)):
                meter.count_member()
                if member.is_dir() or not _may_be_log_member(member.filename):
                    continue
                if member.flag_bits & 1:
                    raise UsageError(f"{source.name} is encrypted; unpack it first")
                with archive.open(member) as stream:
                    yield Source(f"{source.name}/{member.filename}", meter.expanding(stream.read))


def _tar_members(source: Source, meter: _Meter) -> Iterator[Source]:
    import tarfile

    with tarfile.open(fileobj=cast("IO[bytes]", source), mode="r|") as archive:
        for member in archive:
            meter.count_member()
            if member.isfile() and _may_be_log_member(member.name):
                stream: Any = archive.extractfile(member)
                # The holes of a sparse member are expansion too.
                read = meter.expanding(stream.read1) if member.issparse() else stream.read1
                yield Source(f"{source.name}/{member.name.removeprefix('./')}", read)


def _may_be_log(name: str) -> bool:
    hidden = name.startswith(".") or name in ("__pycache__", "__MACOSX", "site-packages", "node_modules")
    return not hidden and not _NOT_LOGS.search(name)


def _may_be_log_member(path: str) -> bool:
    return all(_may_be_log(part) for part in path.split("/") if part not in (".", ".."))


def _reading_order(name: str) -> tuple[bool, int, str]:
    """A saved report first, and rank-2 before rank-10."""
    return not name.endswith("report.json"), len(name), name


def _reason(error: Exception) -> str:
    if isinstance(error, EOFError):
        return "the compressed data is incomplete"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
