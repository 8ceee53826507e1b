"""How a shell or srun says that a signal has ended a command: in the words of strsignal()."""

# A job's script ends such helpers by itself.
_HELPER = r"\(|\{|(?:(?:sudo )?pkill|while|sleep|tail|tee|watch|top|\w+stat|nvidia-smi|dcgm\w*|tensorboard)\b"


def ended_by(words: str) -> str:
    """A pattern for `run.sh: line 9: 81 WORDS cmd`, `[1]+ WORDS cmd`, `task 3: WORDS` and WORDS alone."""
    before = r"(?:line \d+:\s*\d+|^\[\d+\][+-]?|tasks? [\d,-]+:)\s*"
    return (
        rf"{before}(?:{words})\b(?: \(core dumped\))?(?:$|(?<=\))|\s+(?!\s|{_HELPER}))|^(?:{words})(?: \(|$)"
    )
