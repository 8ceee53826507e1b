"""What to measure, and nccl-tests' arithmetic of sizes and bandwidths."""

from __future__ import annotations

from dataclasses import dataclass

from rankup.errors import UsageError
from rankup.report import Measurement

# These have one part for each rank, and their size is that of all the parts together.
IN_PARTS = ("all_gather", "reduce_scatter", "alltoall", "gather", "scatter")
COLLECTIVES = ("all_reduce", "broadcast", "reduce", *IN_PARTS, "sendrecv")
OPERATIONS = ("sum", "prod", "min", "max", "avg")
ELEMENT_BYTES = {
    "int8": 1,
    "uint8": 1,
    "int32": 4,
    "int64": 8,
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "float64": 8,
}
_MOST_SIZES = 10_000


@dataclass(frozen=True)
class Plan:
    """Sizes are in bytes. They grow by `step` if that is above 0, and else by `factor`."""

    collective: str = "all_reduce"
    backends: tuple[str, ...] = ("gloo", "rankup")
    device: str = "cpu"
    smallest: int = 8
    largest: int = 64 * 1024 * 1024
    factor: int = 2
    step: int = 0
    iterations: int = 20
    warmups: int = 1
    checks: int = 1
    dtype: str = "float32"
    op: str = "sum"
    root: int = 0
    timeout: float = 120.0

    def __post_init__(self) -> None:
        for name, value, allowed in (
            ("collective", self.collective, COLLECTIVES),
            ("datatype", self.dtype, tuple(ELEMENT_BYTES)),
            ("operation", self.op, OPERATIONS),
            ("device", self.device, ("cpu", "cuda")),
        ):
            if value not in allowed:
                raise UsageError(f"the {name} must be one of {', '.join(allowed)}, not {value!r}")
        for flag, number, least in (
            ("-b", self.smallest, 1),
            ("-f", self.factor, 2),
            ("-i", self.step, 0),
            ("-n", self.iterations, 1),
            ("-w", self.warmups, 0),
            ("-c", self.checks, 0),
            ("-r", self.root, 0),
        ):
            if number < least:
                raise UsageError(f"{flag} must be at least {least}, not {number}")
        if self.largest < self.smallest:
            raise UsageError(f"-e ({self.largest} bytes) must not be below -b ({self.smallest} bytes)")
        if self.step and (self.largest - self.smallest) // self.step >= _MOST_SIZES:
            raise UsageError(f"-i {self.step} gives more than {_MOST_SIZES} sizes")
        if not self.backends:
            raise UsageError("name at least one backend")

    def counts(self, ranks: int) -> list[int]:
        """For each size, the elements of the tensor or of one rank's part, without zeros or repeats."""
        element = ELEMENT_BYTES[self.dtype]
        counts, size = [], self.smallest
        while size <= self.largest:
            # As in nccl-tests, a part is a multiple of 16 bytes.
            counts.append((size // ranks // 16 * 16 if self.collective in IN_PARTS else size) // element)
            size = size + self.step if self.step else size * self.factor
        return [count for count in dict.fromkeys(counts) if count]

    def size(self, count: int, ranks: int) -> int:
        return count * ELEMENT_BYTES[self.dtype] * (ranks if self.collective in IN_PARTS else 1)

    def measurement(self, backend: str, count: int, ranks: int, seconds: float, wrong: int) -> Measurement:
        size = self.size(count, ranks)
        algbw = size / seconds / 1e9
        busbw = algbw * bus_factor(self.collective, ranks)
        checked = wrong if self.checks else None
        return Measurement(
            backend, self.collective, size, seconds * 1e6, algbw, busbw, count, self.dtype, checked
        )


def bus_factor(collective: str, ranks: int) -> float:
    """Turns size over time into the rate on one link, which can be compared across numbers of ranks."""
    if collective == "all_reduce":
        return 2 * (ranks - 1) / ranks
    return (ranks - 1) / ranks if collective in IN_PARTS else 1.0
