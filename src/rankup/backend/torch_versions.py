"""What a release of torch allows."""

from __future__ import annotations


def release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))


def has_python_backends(torch_version: str) -> bool:
    """Whether ours can serve one device of a group. Older releases give it every device of a mixed one."""
    return release(torch_version) >= (2, 14)
