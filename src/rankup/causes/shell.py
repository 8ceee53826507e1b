"""How a shell, srun or systemd says that a command has ended. A signal is in the words of strsignal()."""

# A journal has every unit's failures. These names say that the unit is the job's.
UNIT_OF_A_JOB = r"(?:llm|sglang|\bray|torch|train|infer|model)\S*\.service: "
# A job's script ends such helpers by itself.
_HELPER = r"\(|\{|(?:(?:sudo )?pkill|while|sleep|tail|tee|watch|top|\w+stat|nvidia-smi|dcgm\w*|tensorboard)\b"


def ended_by(words: str) -> str:
    """A pattern for `run.sh: line 9: 81 WORDS cmd`, `[1]+ WORDS cmd`, `task 3: WORDS` and WORDS alone."""
    before = r"(?:line \d+:\s*\d+|^\[\d+\][+-]?|tasks? [\d,-]+:)\s*"
    return (
        rf"{before}(?:{words})\b(?: \(core dumped\))?(?:$|(?<=\))|\s+(?!\s|{_HELPER}))|^(?:{words})(?: \(|$)"
    )
