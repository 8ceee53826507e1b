"""How long work says where it is, without knowing who shows it."""

from collections.abc import Callable

# Called with what is done, the total if known, and what is going on. Any thread may call it.
OnProgress = Callable[[float, float | None, str], None]
