"""The NCCL and Gloo settings that a job will get, where each comes from, and the mistakes in them."""

from __future__ import annotations

import contextlib
import functools
import os
import pwd
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from rankup.host.gpus import DISTANCES

ENVIRONMENT = "the environment"

_PATH_LEVELS = ("LOC", *DISTANCES, "NVB", "C2C", "P2C", "PXN")
_SUBSYSTEMS = (
    "ALL|ALLOC|ALLOC_HOST|BOOTSTRAP|CALL|COLL|DESTROY|DIAG|ENV|GRAPH|INIT|NET|NVLS|P2P|PROFILE|PROXY|RAS|REG|"
    "SHM|TUNING"
)
_NUMBER = r"\s*[-+]?(0x[0-9a-f]+|\d+)\s*"
_LEVEL = (rf"(?i){'|'.join(_PATH_LEVELS)}|\d+", f"one of {', '.join(_PATH_LEVELS[:6])}")
_FAMILY = ("AF_INET6?", "AF_INET or AF_INET6")
# torch raises on any other value.
_SWITCH = ("(?i)[01ynft]|yes|no|true|false", "0 or 1")
_TORCH_SWITCHES = (
    "AVOID_RECORD_STREAMS BCAST_UNIQUEID BLOCKING_WAIT CUDA_EVENT_CACHE DESYNC_DEBUG DUMP_ON_TIMEOUT "
    "ENABLE_MONITORING ENABLE_TIMING EXTRA_DUMP_ON_EXEC HIGH_PRIORITY LOG_CPP_STACK_ON_UNCLEAN_SHUTDOWN "
    "NAN_CHECK PROPAGATE_ERROR RETHROW_CUDA_ERRORS SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING "
    "TEARDOWN_ON_TIMEOUT TRACE_CPP_STACK USE_COMM_NONBLOCKING USE_TENSOR_REGISTER_ALLOCATOR_HOOK"
)
_TORCH_NUMBERS = (
    "ASYNC_ERROR_HANDLING COORD_CHECK_MILSEC HEARTBEAT_TIMEOUT_SEC NONBLOCKING_TIMEOUT RANKS_PER_ROOT "
    "TRACE_BUFFER_SIZE WAIT_TIMEOUT_DUMP_MILSEC"
)
# What torch's NCCL process groups read. TORCH_NCCL_ENCRYPTION_PSK is a secret, and must stay out.
_TORCH_FORMS = {
    **{f"TORCH_NCCL_{name}": _SWITCH for name in _TORCH_SWITCHES.split()},
    **{f"TORCH_NCCL_{name}": (f"(?i){_NUMBER}", "a number") for name in _TORCH_NUMBERS.split()},
    "TORCH_DIST_USE_NCCL2": ("[01]", "0 or 1"),
}
_FORMS = {
    **_TORCH_FORMS,
    "NCCL_CTA_POLICY": (
        rf"(?i){_NUMBER}|((DEFAULT|EFFICIENCY|ZERO)(\||$))+",
        "a number, or DEFAULT, EFFICIENCY or ZERO",
    ),
    "NCCL_DEBUG": ("(?i)VERSION|WARN|ATTN|INFO|ABORT|TRACE", "one of VERSION, WARN, INFO and TRACE"),
    "NCCL_DEBUG_SUBSYS": (
        rf"(?i)\^?(({_SUBSYSTEMS})(,|$))+",
        "a list of subsystems, such as INIT,NET,GRAPH",
    ),
    "NCCL_P2P_LEVEL": _LEVEL,
    "NCCL_NET_GDR_LEVEL": _LEVEL,
    "NCCL_SOCKET_FAMILY": _FAMILY,
    "NCCL_IB_ADDR_FAMILY": _FAMILY,
    "NCCL_SOCKET_IFNAME": (r"""[^\s"']{2,}""", "a list of names without spaces or quotes"),
    "NCCL_IB_HCA": (r"""[^\s"']+""", "a list of names without spaces or quotes"),
    "GLOO_SOCKET_IFNAME": (r"""[^\s"'^=]+""", "a list of exact names, without ^, = or spaces"),
}
_PREFIX = re.compile("(TORCH_)?NCC?L+_|GLOO_|TORCH_DIST_USE_NCC")
_OTHER_READERS = (
    *_TORCH_FORMS,
    "GLOO_SOCKET_IFNAME",
    "GLOO_DEVICE_TRANSPORT",
    # Read by older releases of torch, or set by NVIDIA's container images.
    "NCCL_ASYNC_ERROR_HANDLING",
    "NCCL_BLOCKING_WAIT",
    "NCCL_DESYNC_DEBUG",
    "NCCL_HOME",
    "NCCL_VERSION",
)


@dataclass(frozen=True)
class Setting:
    """`source` is ENVIRONMENT or the path of a file."""

    value: str
    source: str = ENVIRONMENT


@dataclass(frozen=True)
class CommSettings:
    """`known` holds only variables that NCCL, Gloo or torch read: any other may hold a secret."""

    known: Mapping[str, Setting]
    mistakes: tuple[str, ...] = ()

    def values(self) -> dict[str, str]:
        return {name: setting.value for name, setting in self.known.items()}


def read(
    environment: Mapping[str, str] = os.environ, root: Path = Path("/"), with_home: bool = True
) -> CommSettings:
    """The environment wins over the user's file, and that over /etc/nccl.conf."""
    found = {name: Setting(value) for name, value in environment.items() if _PREFIX.match(name)}
    mistakes = []
    own = [_user_file(environment)] if with_home else []
    for path in (*own, root / "etc/nccl.conf"):
        for name, value in _assignments(path):
            if re.fullmatch(r"\w+", name):
                if name.startswith("NCCL_"):
                    found.setdefault(name, Setting(value, str(path)))
            elif meant := re.search(r"NCCL_\w+", name):
                mistakes.append(f"{path} does not set {meant[0]}: NCCL reads only plain NAME=value lines")
    mistakes += filter(None, (_mistake(name, found[name].value) for name in sorted(found)))
    known = {name: found[name] for name in sorted(found) if name in _variables()}
    return CommSettings(known, tuple(mistakes))


def _user_file(environment: Mapping[str, str]) -> Path:
    if environment.get("NCCL_CONF_FILE"):
        return Path(environment["NCCL_CONF_FILE"])
    # NCCL asks the password database through 2.29, and $HOME since.
    homes = [environment.get("HOME", "/")]
    with contextlib.suppress(KeyError):
        homes.insert(0, pwd.getpwuid(os.getuid()).pw_dir)
    paths = [Path(home, ".nccl.conf") for home in homes]
    return next(filter(os.path.isfile, paths), paths[0])


def _assignments(path: Path) -> Iterator[tuple[str, str]]:
    with contextlib.suppress(OSError):
        for line in path.read_text(errors="replace").splitlines() if path.is_file() else ():
            name, equals, value = line.partition("=")
            if equals and not name.lstrip().startswith("#"):
                yield name, value


def _mistake(name: str, value: str) -> str:
    if name not in _variables():
        import difflib

        # Plugins and newer releases have variables of their own, so only a near miss counts.
        words = sorted(name.split("_"))
        meant = [known for known in _variables() if sorted(known.split("_")) == words]
        meant = meant or difflib.get_close_matches(name, _variables(), n=1, cutoff=0.91)
        return f"nothing reads {name}, which is close to {meant[0]}" if meant else ""
    form, expected = _FORMS.get(name, (f"(?i){_NUMBER}", "a number") if _variables()[name] else (".*", ""))
    if value and not re.fullmatch(form, value, re.DOTALL):
        return f"{name}={value!r} is not {expected}"
    return ""


@functools.cache
def _variables() -> dict[str, bool]:
    """Each known variable, and whether it takes a number."""
    lines = Path(__file__).with_name("nccl_variables.txt").read_text().splitlines()[1:]
    return dict.fromkeys(_OTHER_READERS, False) | {line.split()[0]: line.endswith(" int") for line in lines}
