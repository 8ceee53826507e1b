"""One line of a log: who spoke, and what they said."""

from __future__ import annotations

import enum
import re
from dataclasses import dataclass

_TYPOGRAPHY = str.maketrans(
    {"→": "->", "‘": "'", "’": "'", "“": '"', "”": '"', "–": "--", "—": "--", "−": "-", "…": "...", "：": ":"}
)
_TIME = r"\d\d:\d\d:\d\d(?:[.,]\d+)?"
_SGLANG = r"(?: [A-Z_]{0,6}[A-Z]P\d{1,4}){1,6}\]"  # as in DP0 TP1
_PREFIX = re.compile(
    r"\s*(?:"
    r"\[rank(?P<rank>\d{1,7})\](?::|(?= ))"  # PyTorch
    r"|\[\d+,(?:mpirank:)?(?P<mpi>\d{1,7})(?:,[\w.-]{1,64})?\] ?<std(?:out|err)>:"  # Open MPI, SageMaker
    r"|(?P<replica>[\w.]{1,40}-[\w.-]{1,60}/\d{1,4}(?: |$)|\w{1,40}/\d{1,4} (?=\[))"  # TorchX, NeMo Run
    r"|\[(?P<hydra>\d{1,7})\](?:<std(?:out|err)>:| (?!finished collective #)|$)"  # MPICH, Horovod
    r"|(?P<task>\d{1,5}):(?: |$)"  # srun --label
    r"|\[(?P<local>[A-Za-z][\w.-]{0,62}:?\d)\]:"  # torchrun --tee
    r"|\((?P<actor>[\w.:<>()=\[\] -]{0,120}?pid=\d+)(?:, ip=\[?(?P<ip>[\da-f.:]+)\]?)?\)"  # Ray, vLLM
    r"|\[(?P<pod>pod/[\w./-]+)\]|(?P<service>[a-z][\w.-]{0,62}[-_]\d+) +\| "  # kubectl, Compose
    r"|(?!(?:python|mlx|hfi|cuda|eth|rank|step|epoch|iter|layer|loss|top|sha|fp|bf)[\d._]+:)"  # no hosts
    r"(?!\w[\w.]{0,80}\.(?:[A-Z][a-z]\w{0,60}|[A-Z]\w{0,60}Error|error):)"  # nor is sqlite3.OperationalError
    r"(?P<host>(?:\d{1,3}\.){3}\d{1,3}|[a-z][a-z_-]{0,30}\d[\w.-]{0,40}"  # pdsh
    r"|localhost|[a-z-]{0,20}(?:master|worker|node|host)[a-z-]{0,9}):(?: |$)"
    r"|[\w.-]{1,64} [\w./-]{1,40}(?P<pid>\[\d{1,8}\]): "  # journald
    r"|[^\t]{1,80}\t[^\t]{1,80}\t(?=\d{4}-\d\d-\d\dT)|\d{1,7}\t(?!\d)"  # GitHub Actions, cat -n
    rf"|\[?\d{{4}}[-/]\d\d[-/]\d\d[T _]{_TIME}(?:Z|[+-]\d\d:?\d\d)?(?:{_SGLANG}|\]?:?)|\[{_TIME}\]|{_TIME} "
    rf"|\[?(?:[A-Z][a-z]{{2}} ){{1,2}} ?\d\d? {_TIME}(?: \d{{4}})?\]?|\[ *\d+\.\d+\]"  # date, syslog, dmesg
    rf"|(?:ERROR|WARNING|INFO|DEBUG) \d\d-\d\d {_TIME} \[?[\w./]+:\d+\]"
    r"|##\[\w+\]|<?std(?:out|err)>?:|E {3}|[│|] "
    r")"
)
_NCCL = re.compile(r"(?<![\w.-])([\w.-]{1,64}):(\d{1,8}):\d{1,8} \[(-?\d+)\] ")
_NCCL_IDS = re.compile(r":\d{1,8} \[")  # far quicker to look for
_RANK_IN_NAME = re.compile(r"(?<![a-z])(?<!node[-_])(?<!local[-_])rank[-_. ]?(\d{1,7})(?!\d)", re.IGNORECASE)
_MOST_PREFIXES = 8


class LineKind(enum.Enum):
    """Only a program's output is evidence of what the job did."""

    OUTPUT = enum.auto()
    SOURCE = enum.auto()
    COMMAND = enum.auto()
    TALK = enum.auto()


@dataclass(slots=True)
class Line:
    """`text` is as it was written, for quoting. `body` has no prefixes, odd spaces or typography."""

    source: str
    number: int
    text: str
    body: str
    message: str = ""  # `text` without prefixes, indented as it was
    rank: int | None = None  # global, where a prefix or the file's name says so
    host: str = ""
    prefix_host: str = ""  # the launcher's name for it, which NCCL's may differ from
    pid: int | None = None  # only on NCCL's own lines
    tag: str = ""  # any other prefix that tells processes apart
    run_on: bool = False  # newlines were lost here, so it may end with another line's text
    kind: LineKind = LineKind.OUTPUT
    after_gap: bool = False  # lines before it were not read

    @property
    def speaker(self) -> tuple[str, int | None, str]:
        """Equal for the lines of one process, as far as can be told."""
        return self.source, self.rank, self.tag


def rank_in_name(source: str) -> int | None:
    """The rank that a file such as rank-3.log or rank.03/stdout belongs to."""
    found = _RANK_IN_NAME.findall("/".join(source.replace("\\", "/").split("/")[-2:]))
    return int(found[-1]) if found else None


def without_prefixes(text: str) -> str:
    """`text` without what launchers and log collectors put before it."""
    return text[_prefixes(text)[0] :]


def _prefixes(text: str) -> tuple[int, dict[str, str]]:
    end = 0
    found: dict[str, str] = {}
    for _ in range(_MOST_PREFIXES):
        if not (prefix := _PREFIX.match(text, end)):
            break
        end = prefix.end()
        if name := prefix.lastgroup:
            found[name] = prefix[name]
    return end, found


def parse(source: str, number: int, text: str, rank: int | None = None) -> Line:
    """`rank` is that of the whole file, if it has one."""
    if (bare := _NCCL.match(text)) and text.isascii():  # by far the most common line of a large job
        return Line(
            source,
            number,
            text.rstrip(),
            " ".join(text.split()),
            text.rstrip(),
            rank,
            bare[1],
            "",
            int(bare[2]),
        )
    end, found = _prefixes(text)
    message = text[end:]
    if "x across cluster]" in message:  # Ray's count of the lines that it left out
        message = message.rpartition("[repeated ")[0]
    body = " ".join((message if message.isascii() else message.translate(_TYPOGRAPHY)).split())
    line = Line(source, number, text.strip(), body, message.rstrip(), rank)
    if found:
        # srun's label counts tasks, and a task is often a whole node's launcher. So it is no rank.
        if said := found.pop("rank", None) or found.pop("mpi", None):
            line.rank = int(said)
        line.host = line.prefix_host = found.get("host") or found.get("ip", "")
        line.tag = " ".join(found.values())
    if _NCCL_IDS.search(body) and (nccl := _NCCL.search(body)):
        line.host, line.pid = nccl[1], int(nccl[2])
    return line
