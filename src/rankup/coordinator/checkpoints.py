"""Which checkpoints are torn, and which rank is to save after a fault."""

from __future__ import annotations

import os
from typing import Literal

from rankup import causes
from rankup.cause_id import CauseId
from rankup.causes import Cure, Facts, advise
from rankup.coordinator import contact
from rankup.job.settings import PolicySettings
from rankup.job.state import JobState
from rankup.job.training import TornCheckpoint, pattern
from rankup.phrases import name_numbers
from rankup.report import Finding

NONE_WHOLE = "there is no whole checkpoint to resume from"
# After these, a rank that was not blamed may have trained on something wrong too.
_TAINTING = (CauseId.NON_FINITE, CauseId.DATA_CORRUPTION, CauseId.COLLECTIVE_MISMATCH, CauseId.MODEL_MISMATCH)


def mode(settings: PolicySettings) -> Literal["", "report", "recover", "jit"]:
    if settings.recover:
        return "jit" if settings.jit_checkpoint else "recover"
    return "report" if settings.restarts else ""


def torn(state: JobState) -> tuple[TornCheckpoint, ...]:
    """Between two attempts: those that a script would find by itself, and that a rank has not finished."""
    whole = [each.path for each in state.training.whole if each.expected]
    found = []
    for save in state.training.saves:
        alike = [path for path in whole if pattern(path) == pattern(save.path)]
        path = _whole_step(save.path, alike[-1]) if alike else save.path
        if not save.is_whole and not any(each.startswith(path + os.sep) for each in whole):
            beside = [each for each in whole if os.path.dirname(each) == os.path.dirname(save.path)]
            found.append(TornCheckpoint(path, (beside or [""])[-1], save.pointer))
    return tuple(found)


def none_whole(state: JobState) -> Finding | None:
    training = state.training
    if not training.saves or training.began_resumed or any(each.expected for each in training.whole):
        return None
    if not (save := next((each for each in reversed(training.saves) if not each.is_whole), None)):
        return None
    who = name_numbers("rank", sorted(save.expected - save.finished))
    summary = f"{save.path} is torn, since {who} did not finish it, and the job has no earlier checkpoint."
    remedies = advise(CauseId.CHECKPOINT_DAMAGED, Facts(path=save.path, under_rankup=True))
    return Finding(CauseId.CHECKPOINT_DAMAGED, "certain", summary, remedies=remedies)


def rescuers(state: JobState, finding: Finding) -> tuple[tuple[int, ...], str]:
    """The ranks of one node, which are to try in turn; or none, and a sentence that says why."""
    if not (
        state.settings.jit_checkpoint and state.is_running and state.training.attempt == state.attempt.number
    ):
        return (), ""
    if finding.cause in _TAINTING:
        return (), f"No rank saves its state, since after {finding.cause} none can be trusted."
    # A transfer that fails says nothing against the state at either end.
    blamed = set() if finding.pairs else set(finding.ranks)
    hardware = causes.of(finding.cause).cure is Cure.NODE or finding.cause == CauseId.CUDA_ERROR
    for node in state.active:
        ranks = tuple(rank for rank in _ranks_of(state, node) if rank not in blamed)
        is_suspect = (
            hardware
            and not (finding.ranks or finding.pairs)
            and (not finding.hosts or state.hostname(node) in finding.hosts)
        )
        if ranks and not is_suspect and node not in contact.troubled(state):
            return ranks, ""
    return (), "No rank saves its state, since none is left that is not at fault."


def _ranks_of(state: JobState, node: int) -> list[int]:
    """A command may start more ranks than rankup was told of."""
    host, ranks = state.hostname(node), set(state.nodes[node].node.ranks)
    if [state.hostname(each) for each in state.members].count(host) == 1:
        ranks.update(each.rank for each in state.ranks.values() if each.host == host)
    return sorted(ranks)


def _whole_step(path: str, earlier: str) -> str:
    """Of `step-40/model`, after `step-20/model`, it is `step-40` that the script would find."""
    parts, shared = path.split(os.sep), os.path.commonpath([path, earlier]).rstrip(os.sep).split(os.sep)
    return os.sep.join(parts[: len(shared) + 1])
