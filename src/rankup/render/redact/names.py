"""The names of hosts and users: where they give themselves away, and their aliases."""

from __future__ import annotations

import contextlib
import getpass
import re
import socket

from rankup.report import Report

PUBLIC_SITE = r"(?:[\w-]+\.)*(?:nvidia\.com|pytorch\.org|python\.org|open-mpi\.org|kubernetes\.io)"

_NAME = r"[A-Za-z0-9][\w-]{0,62}"
_HOST = rf"(?<![\w.%-])({_NAME}(?:\.{_NAME}){{0,9}})"
_HOSTS = r"([\w.:,-]+)"
_HOST_SETTING = (
    r"(?i:master[_-]addr(?:ess)?|main_process_ip|rdzv[_-]endpoint|host_?name|hostid|comm_id"
    r"|node_?(?:name|list))"
)
_NOT_A_SYMBOL = r"(?!plt|GLIBC|CXXABI|sha256|0x)"
_RELAYED = r"(?: +File \"| Traceback| \[| [\w.]{1,80}Error: )"
_AFTER_A_TOP_DOMAIN = "|".join(
    rf"(?<=\.{top})" for top in ("com", "org", "edu", "gov", "internal", "local", "lan")
)
_HOST_SIGNS = [
    re.compile(sign)
    for sign in (
        rf"{_HOST}:\d+:\d+ \[\d+\] ",  # NCCL's prefix
        rf"{_HOST}<\d{{2,5}}>",  # NCCL's peers
        r"\bnccl\.([\w.-]{1,200}?)\.\d+\.log",
        rf"\[{_HOST}\]:\d+",  # c10d and Gloo
        rf"(?:to|of|at) \({_HOST}, \d{{2,5}}\)",
        rf"\[{_HOST}:\d{{3,}}\]",  # Open MPI
        rf"\[{_HOST}:\d+ *:\d+(?::\d+)?\]",  # UCX
        rf"(?m:(?:^|=)(?=[\w.-]{{1,60}}\d)(?!rank\d|python\d){_HOST}:{_RELAYED})",  # pdsh
        rf"\[{_HOST}:\d+\]:",  # torchrun's prefix, with the host as its role
        rf"(?m:\b[Hh]ost(?: +:|:) +{_HOST}\s*$)",  # torchrun's and Open MPI's summaries
        rf"\bnode '{_HOST}_\d+_\d+'",  # torch elastic
        rf"\bon node {_HOST} exited",
        rf"\bsrun: error: {_HOST}: task",
        rf"\bON {_HOST} CANCELLED",
        rf"\b[a-z][a-z0-9]{{1,7}}://(?:[^\s/@]{{1,200}}@)?{_HOST}",
        rf"\w@{_NOT_A_SYMBOL}(?=[A-Za-z]){_HOST}",
        rf"{_HOST_SETTING}[\"']?(?:=|: +)[\"']?{_HOSTS}",
        rf"(?:-{_HOST_SETTING}|_master_addr|--hosts?|(?<= )-H)[ =]{_HOSTS}",
        r"\b(ip(?:-\d{1,3}){4})\b",  # EC2
        rf"{_HOST}(?:{_AFTER_A_TOP_DOMAIN})(?![\w(]|\.\w)",
    )
]
_USER_SIGNS = [
    re.compile(sign)
    for sign in (
        r"[/\\](?:home\d?|homes|[Uu]sers)[/\\](\w[\w.-]*)",
        rf"(?<![\w.+-])([A-Za-z][\w.+-]{{0,63}})@{_NOT_A_SYMBOL}[A-Za-z0-9]",
        r"(?:USER|USERNAME|LOGNAME|\buser|\busername)=(\w[\w.-]*)",
        r"[(,] ?(?:user|owner) (\w[\w.-]*)[,)]",
        r"\b(?:of|by) user (\w[\w-]*)",
    )
]
_EXTENSION = r"\.(?:py|pyx|c|cc|cpp|cu|h|hpp|so|log|out|err|txt|json|xml|ya?ml|sh|gz|conf)"
_DOMAIN = rf"(?![\w.-]{{0,200}}{_EXTENSION}\b)(?:\.[A-Za-z][A-Za-z0-9-]*){{2,}}"
# A file, a public site, or an attribute in a traceback's code, as in `master_addr=args.master_addr`.
_NO_HOST = re.compile(rf".*{_EXTENSION}|{PUBLIC_SITE}|github\.com|(?:self|args|os|cfg|config)\..*|.*\..*_.*")
# Names that say nothing about their owner, and that are everyday words in a log or in advice.
_ANONYMOUS = frozenset(
    """localhost localhost.localdomain root user admin host hostname node master worker server client rank
    gpu cpu cuda nccl gloo torch pytorch nvidia ray slurm mpi docker ubuntu rankup python train test main job
    data dev app nobody none unknown the an as at be by do if in is it no of ok on or so to up cc ib id ip
    lo ms py sh us""".split()  # noqa: SIM905
)


class Aliases:
    def __init__(self) -> None:
        self._numbers: dict[str, dict[str, int]] = {}

    def __call__(self, kind: str, name: str) -> str:
        numbers = self._numbers.setdefault(kind, {})
        return f"{kind}-{numbers.setdefault(name, len(numbers) + 1)}"


class Names:
    def __init__(self, report: Report) -> None:
        self._alias = Aliases()
        self._known: dict[str, str] = {}
        findings = (*report.findings, *report.warnings)
        for host in (
            *(host.name for host in report.hosts),
            *(rank.host for rank in report.ranks),
            *(name for route in report.routes for name in (route.source, route.target)),
            *(name for finding in findings for name in finding.hosts),
            *(name for finding in findings for pair in finding.pairs for name in pair),
            *(name for check in report.checks for name in check.hosts),
            *(name for attempt in report.attempts for name in (*attempt.nodes, *attempt.hosts)),
            *(name for speed in report.speeds for name in speed.hosts),
            *report.exclude,
            socket.gethostname(),
        ):
            self._add_host(host)
        with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
            self._add("user", getpass.getuser())

    def learn(self, text: str, label: str) -> str:
        """Note the hosts and users that `text` gives away, and return it as it is."""
        labelled = f"{label}={text}"
        for sign in _HOST_SIGNS:
            for hosts in sign.findall(labelled):
                for host in hosts.split(","):
                    name = host.partition(":")[0].rstrip(".")
                    if not _NO_HOST.fullmatch(name[:253]):
                        self._add_host(name)
        for sign in _USER_SIGNS:
            for user in sign.findall(labelled):
                self._add("user", user.rstrip("."))
        return text

    def _add_host(self, name: str) -> None:
        if re.match(r"[\d.]*(?![\w.-])|[0-9a-f]*:[0-9a-f]*:", name):
            return  # An address is hidden as an address.
        name = re.split(r"[^\w.-]", name)[0]  # Nodes that share a host are told apart by a suffix.
        if name.lower() in _ANONYMOUS:
            return
        short, _, domain = name.lower().partition(".")
        self._add("host", short)
        if domain:
            self._known.setdefault(name.lower(), self._in_domain(short, domain))

    def _add(self, kind: str, name: str) -> None:
        name = name.lower()
        if name not in self._known and name not in _ANONYMOUS and not re.fullmatch(r"\d*|[a-z]", name):
            self._known[name] = self._alias(kind, name)

    def _in_domain(self, short: str, domain: str) -> str:
        return f"{self._known.get(short, short)}.{self._alias('domain', domain)}"

    def pattern(self) -> str:
        """Matches a known name, with any domain after it, or a Slurm list of known hosts."""
        names = "|".join(map(re.escape, sorted(self._known, key=len, reverse=True))) or "(?!)"
        stems = {name.rstrip("0123456789") for name in self._known} - self._known.keys() - _ANONYMOUS - {""}
        lists = "|".join(map(re.escape, sorted(stems))) or "(?!)"
        return rf"(?<![A-Za-z0-9])(?i:(?:{names})(?:{_DOMAIN})?(?![A-Za-z0-9])|(?:{lists})\d*\[[\d,-]+\])"

    def hide(self, text: str) -> str:
        """The alias of what `pattern` matched."""
        name = text.lower()
        if name in self._known:
            return self._known[name]
        if name.endswith("]"):
            return self._alias("hosts", name)
        short, _, domain = name.partition(".")
        return self._in_domain(short, domain) if domain else self._alias("name", name)
