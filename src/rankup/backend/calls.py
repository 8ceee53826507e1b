"""What a rank called: the part that all ranks must agree on, as a digest and in words."""

from __future__ import annotations

import functools
import hashlib
from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import torch

STAMP_BYTES = 16
_DIGEST_BYTES = 8
_MOST_LISTED = 8
_NO_TIME = timedelta()


class CallSignature(NamedTuple):
    name: str
    digest: bytes
    text: str

    def stamp(self, number: int) -> bytes:
        """What ranks compare before any data moves: the call, and its number in the group."""
        return self.digest + number.to_bytes(STAMP_BYTES - _DIGEST_BYTES, "big")


@functools.lru_cache(maxsize=4096)
def signature_of(
    name: str, tensors: tuple[tuple[int, torch.dtype], ...] = (), detail: str = ""
) -> CallSignature:
    """`tensors` holds element counts and dtypes. Shapes may differ between ranks, as with Gloo and NCCL."""
    words = [describe(count, dtype) for count, dtype in tensors]
    whole = repr((name, words, detail)).encode()
    digest = hashlib.blake2b(whole, digest_size=_DIGEST_BYTES).digest()
    if len(words) > _MOST_LISTED:
        # The digest tells two long lists apart even if the part shown does not.
        words[_MOST_LISTED:] = [f"{len(words) - _MOST_LISTED} more #{digest[:3].hex()}"]
    return CallSignature(name, digest, f"{name}({', '.join(filter(None, [*words, detail]))})")


def timeout_of(opts: object, default: timedelta | None = None) -> float | None:
    """The seconds that torch's options allow one call, if they say."""
    timeout = getattr(opts, "timeout", default)
    return timeout.total_seconds() if timeout and timeout > _NO_TIME else None


@functools.lru_cache(maxsize=4096)
def describe(count: int, dtype: torch.dtype) -> str:
    return f"{count} x {str(dtype).removeprefix('torch.')}"
