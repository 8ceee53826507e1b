"""Patterns for the driver's Xids, by the immediate action in NVIDIA's Xid catalogue of October 2025."""


def _xid(*numbers: int) -> str:
    return rf"\bXid \(\S{{1,30}}\): (?:{'|'.join(map(str, numbers))})\b"


# Xid 154 only announces which action the GPU needs from now on.
_NEW_ACTION = _xid(154) + r".{0,200} to 0x"

# Xid 45 is the clean-up after another Xid, or after a process was killed.
NO_ACTION = (
    _xid(37, 38, 44, 45, 63, 66, 67, 92, 93, 106, 107, 121, 137, 141, 152, 153, 157, 160, 161)
    + rf"|{_NEW_ACTION}0\b"
)

# Xid 43 needs no action either, but says that a process was stopped for its own fault.
RESTART_THE_JOB = _xid(
    *(8, 11, 13, 25, 31, 32, 39, 40, 41, 43, 60, *range(68, 73), 75, 76, 77, 80, *range(82, 87), 88, 89, 94),
    *(*range(96, 106), *range(126, 136), 139),
)

# The catalogue makes the action for 48 and 74 depend on more than the number. DCGM fails the GPU for both.
RESET_OR_REBOOT = (
    _xid(46, 48, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158)
    + rf"|{_NEW_ACTION}[124]\b"
)
