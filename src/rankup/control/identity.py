"""Whether a caller runs the job's command. It sends only digests, and node 0 says only what kind differs.

The nodes that started the job show which words rightly differ by node: those on which they disagree.
"""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from rankup.control import handshake
from rankup.control.messages import Hello, Identity
from rankup.job.spec import JobSpec

# So that a hello stays small. The rest of a longer command counts as one word.
_MOST_WORDS = 200
_OPTION = re.compile(r"(--?[A-Za-z][\w.-]*)(?:=(.*))?|(\+*[A-Za-z][\w.-]*)=(.*)", re.DOTALL)
_RANK_OPTION = re.compile(r"(rank|index|node_?id)$")
_ALLOCATIONS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")
_OWN = "\0"


def of(argv: Sequence[str], spec: JobSpec, hostname: str) -> Identity:
    names = "|".join(map(re.escape, (hostname, hostname.partition(".")[0])))
    own_name = re.compile(rf"(?<![A-Za-z0-9])({names})(?![A-Za-z0-9])")
    words, seen = [], Counter[str]()
    for option, value in _values(_without_directories(argv)):
        seen[option] += 1
        is_own_rank = value == str(spec.node_rank) or (spec.spare and value.isdecimal())
        general = _OWN if is_own_rank and _RANK_OPTION.search(option) else own_name.sub(_OWN, value)
        words.append((f"{option} {seen[option]}", value, general))
    if rest := words[_MOST_WORDS:]:
        _, exact, general = ("\n".join(column) for column in zip(*rest, strict=True))
        words[_MOST_WORDS:] = [("the rest", exact, general)]
    allocation = next(filter(None, map(os.environ.get, _ALLOCATIONS)), "")
    return Identity(
        {_digest(place): (_digest(exact), _digest(general)) for place, exact, general in words},
        allocation and _digest(allocation),
    )


def difference(caller: Hello, members: Sequence[Hello]) -> str:
    """How the caller's command is not that of `members`, to follow its name. Empty if it is."""
    first, others = members[0].identity, [each.identity for each in members[1:]]
    if all(each.spec.script != caller.spec.script for each in members):
        return "runs another script"
    for place in first.words.keys() | caller.identity.words.keys():
        if not _agree(first, caller.identity, place) and all(_agree(first, each, place) for each in others):
            return "has other arguments"
    # A node that knows the token may come from any allocation.
    is_shared = first.allocation and all(each.allocation == first.allocation for each in others)
    if is_shared and caller.identity.allocation != first.allocation and not handshake.has_token():
        return "is not in the same job of the scheduler, and has no RANKUP_TOKEN"
    return ""


def _agree(one: Identity, other: Identity, place: str) -> bool:
    ours, theirs = one.words.get(place), other.words.get(place)
    return ours[0] == theirs[0] or ours[1] == theirs[1] if ours and theirs else ours == theirs


def _without_directories(argv: Sequence[str]) -> list[str]:
    """Of the program and the script. A later file, such as a config, may be told by its directory alone."""
    script = next((index for index, word in enumerate(argv) if word.endswith((".py", ".sh"))), 0)
    return [os.path.basename(word) if index in (0, script) else word for index, word in enumerate(argv)]


def _values(argv: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each with the option before it, so that neither their order nor an extra option shifts the rest."""
    option, is_bare = "", False
    for word in argv:
        if not (match := _OPTION.fullmatch(word)):
            yield option, word
            is_bare = False
            continue
        if is_bare:
            yield option, ""
        option, value = (match[1] or match[3]).lstrip("-").replace("-", "_"), match[2] or match[4]
        if not (is_bare := not value):
            yield option, value
    if is_bare:
        yield option, ""


def _digest(text: str) -> str:
    # Short, so that it gives a secret argument away to nobody.
    return handshake.sign(f"identity/{text}")[:8]
