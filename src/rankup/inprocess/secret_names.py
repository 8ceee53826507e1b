"""Which variables and options may hold a secret. A rank and its agent must agree on that."""

from __future__ import annotations

_NAME = (
    r"TOKEN(?!IZ|S)|SECRET|PASSW|PASSPHRASE|CREDENTIAL|WEBHOOK|CONNECTION_STRING"
    r"|(?<![A-Z])((API|ACCESS|PRIVATE)?KEY|PSK|DSN)(?![A-Z])|(?<![A-Z])(AUTH|PASS|PAT)$|_PWD$"
)
# The words of a vocabulary, the columns of a data set, and the places where secrets are kept.
_HARMLESS = (
    r"(?<![A-Z])(PAD|[BE]OS|EOD|UNK|SEP|CLS|MASK|STOP|IMAGE)_TOKEN"
    r"|(?<![A-Z])(TEXT|LABEL|INPUT|OUTPUT|PROMPT|METRIC|SORT|JSON)_KEY|_(FILE|PATH|DIR)$"
)


def is_secret(name: str) -> bool:
    import re

    name = name.upper().replace("-", "_").replace(".", "_")
    return bool(re.search(_NAME, name)) and not re.search(_HARMLESS, name)


def may_hold_one(name: str, value: str) -> bool:
    return is_secret(name) or ("://" in value and ("@" in value or "?" in value))
