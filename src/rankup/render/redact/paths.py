"""Paths. Each private directory gets an alias; what is the same on everybody's machine stays."""

from __future__ import annotations

import re
from collections.abc import Callable

from rankup.render.redact.names import Aliases

_PART = r"[\w.+@%~$*{}-]*[\w+@%~$*{}-]|\.\.?(?=/)"
_ROOT = r"(?:~|\.\.?|\$\w+|\$\{\w+\}|-[IL])?/+"
PATTERN = "|".join(
    (
        r'(?<=File ")[^"<\n]{1,1000}(?=")',
        r"\b[A-Za-z]:\\[^\s\"':]+",
        rf"(?<![\w.+@%~$*/)\]}}>-]){_ROOT}(?:{_PART})(?:/+(?:{_PART}))*",
        # Without a root, only a file's extension tells a path from `NET/Socket` or `GB/s`.
        r"(?<![\w.+@%/-])(?:[\w.+@%-]{1,255}/){1,30}[\w.+@%-]{0,255}\w\.[a-z][a-z0-9]{0,10}\b(?![/-]|\.\w)",
    )
)

# Everything from here on belongs to the system or to a published package.
_PUBLIC = re.compile(
    r"""
    ^/(?:sys|proc|etc|s?bin|lib\d*|boot|dev(?!/shm/)|dev/shm(?=/(?:nccl|torch|rankup))|__w/pytorch|dvs/p4)(?![^/])
    | ^/usr(?:/local)?/(?:lib\w*|s?bin|include|share|cuda[^/]*|nvidia|mpi|ucx)(?![^/])
    | ^/opt/(?:conda(?!/envs)|pytorch|nvidia|amazon|hpcx|mellanox|rocm[^/]*)(?![^/])
    | ^(?:torch|rankup|gloo|cupy|accelerate|deepspeed|transformers|lightning|multiprocessing)/
    | ^(?![/~$.]|\w:).*\.(?:cc?|cpp|cuh?|h|hpp)$
    | (?<![^/\\])(?:(?:site|dist)-packages|lib(?:64)?/python\d[\d.]*t?)(?![^/\\])
    | (?<![^/])(?:torch/(?:csrc|lib|distributed)|third_party/gloo)(?![^/])
    """,
    re.VERBOSE,
)
_COMMON_DIRECTORY = re.compile(
    r"""|\.\.?|~|\*|\$\w+|\$\{\w+\}|-[IL]|[A-Za-z]:|home\d?|[Uu]sers?|root|tmp|var|run|opt|usr|local|mnt|dev|shm|data|scratch
    |work|workspace|app|src|build|bin|lib(?:64)?|include|logs?|\.?cache|\.local|\.config|state|rankup|runs|path|to
    |\.?venv|envs?|\.?conda|(?:ana|mini)(?:conda|forge)\d?|python[\d.]*|torchrun|(?:py)?torch|nccl|cuda[\d.-]*
    |misc|transport|graph|plugin|nvidia[\w-]*|(?:open)?mpi""",
    re.VERBOSE,
)
# A maintainer needs the names of code, libraries and logs. The names of data files are private.
_TELLING_FILE = re.compile(
    r".*\.(?:py[cx]?|cc?|cpp|cuh?|h|hpp|so(?:\.\d+)*|sh|conf|xml|log|out|err)(?:\.gz|\.zst)?|report\.\w+|std(?:out|err)"
)


def is_rooted(text: str) -> bool:
    return re.match(r"(?:~|\.\.?)?/|[A-Za-z]:\\", text) is not None


class Paths:
    def __init__(self, aliases: Aliases, hide_words: Callable[[str], str]) -> None:
        """`hide_words` replaces the hosts, users and addresses within a name that otherwise stays."""
        self._aliases = aliases
        self._hide_words = hide_words

    def hide(self, path: str) -> str:
        public = _PUBLIC.search(path)
        start = public.start() if public else len(path)
        private = re.sub(r"[^/\\]+", lambda part: self._part(part[0], part.end() == len(path)), path[:start])
        return private + self._hide_words(path[start:])

    def _part(self, name: str, last: bool) -> str:
        hidden = self._hide_words(name)
        if re.fullmatch(r"(?:user|host)-\d+", hidden) and hidden != name:
            return hidden
        if _COMMON_DIRECTORY.fullmatch(name) or (last and _TELLING_FILE.fullmatch(name)):
            return hidden
        if last and (extension := re.search(r"(?<=.)\.[a-z]\w{0,10}$", name)):
            return self._aliases("file", name) + extension[0]
        return self._aliases("dir", name)
