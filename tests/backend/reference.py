"""Random calls of every collective, each compared with plain arithmetic on all ranks' inputs.

Every rank draws the same case from the seed, so each can work out the right answer alone.
"""

import functools
import random

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
ARITHMETIC = {
    ReduceOp.SUM: torch.add,
    ReduceOp.AVG: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}
# In bytes. They straddle the limits of the opening, of a slot, of a ring of slots, and of a block.
SIZES = [(0, 0), (1, 200), (5_000, 40_000), (32_760, 32_780), (60_000, 300_000), (500_000, 1_200_000)]
LARGEST = (5_300_000, 5_500_000)
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class Case:
    def __init__(self, seed, sizes, group, device):
        self.random = random.Random(seed)
        self.group, self.device = group, device
        self.rank, self.size = group.rank(), group.size()
        self.everyone = range(self.size)
        self.root = self.random.randrange(self.size)
        self.op = self.random.choice(list(ARITHMETIC))
        if self.op in (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR):
            dtypes = [*INTEGERS, torch.bool]
        else:
            extra = {ReduceOp.SUM: [torch.complex64], ReduceOp.AVG: []}.get(self.op, [torch.bool])
            dtypes = FLOATS + INTEGERS + extra
        self.dtype = self.random.choice(dtypes)
        self.count = self.random.randint(*sizes) // self.dtype.itemsize
        self.options = {"group": group, "async_op": self.random.random() < 0.5}
        # How a tensor lies in memory is each rank's own affair.
        self._strided = random.Random(f"{seed}/{self.rank}")

    def __str__(self):
        return f"{self.count} x {self.dtype}, {self.op}, root {self.root} of {self.size}, {self.options}"

    def values(self, count=None):
        """Small whole numbers, on which every order of operations gives the same result."""
        count = self.count if count is None else count
        generator = torch.Generator().manual_seed(self.random.getrandbits(32))
        low = -2 if self.dtype.is_signed else 0
        period = torch.randint(low, 3, (10_007,), generator=generator).to(self.dtype)
        if self.dtype.is_complex:
            period += 1j * period.roll(1)
        return period.repeat(count // len(period) + 1)[:count]

    def each(self, count=None):
        return [self.values(count) for _ in self.everyone]

    def uneven(self):
        return [self.random.choice([0, self.random.randint(0, self.count)]) for _ in self.everyone]

    def place(self, values):
        """A copy to hand to the backend, contiguous or not."""
        step = self._strided.choice([1, 1, 2])
        return torch.empty(len(values) * step, dtype=self.dtype, device=self.device)[::step].copy_(values)

    def blank(self, count=None):
        return self.place(torch.full((self.count if count is None else count,), 99).to(self.dtype))

    def reduced(self, tensors):
        total = functools.reduce(ARITHMETIC[self.op], tensors)
        if self.op != ReduceOp.AVG:
            return total
        return total.div(self.size, rounding_mode=None if total.is_floating_point() else "trunc")

    def expect(self, work, *pairs):
        if work is not None:
            work.wait()
        for actual, expected in pairs:
            if self.op == ReduceOp.AVG and self.dtype.is_floating_point:
                assert torch.allclose(actual.cpu(), expected, atol=4 * torch.finfo(self.dtype).eps), self
            else:
                assert torch.equal(actual.cpu(), expected), self


def all_reduce(case):
    inputs = case.each()
    tensor = case.place(inputs[case.rank])
    case.expect(dist.all_reduce(tensor, case.op, **case.options), (tensor, case.reduced(inputs)))


def all_reduce_coalesced(case):
    inputs = [case.each(count) for count in (case.count, *case.uneven())]
    tensors = [case.place(each[case.rank]) for each in inputs]
    work = dist.all_reduce_coalesced(tensors, case.op, **case.options)
    case.expect(work, *zip(tensors, map(case.reduced, inputs), strict=True))


def broadcast(case):
    inputs = case.each()
    tensor = case.place(inputs[case.rank])
    case.expect(dist.broadcast(tensor, case.root, **case.options), (tensor, inputs[case.root]))


def reduce(case):
    inputs = case.each()
    tensor = case.place(inputs[case.rank])
    expected = case.reduced(inputs) if case.rank == case.root else inputs[case.rank]
    case.expect(dist.reduce(tensor, case.root, case.op, **case.options), (tensor, expected))


def all_gather_uneven(case):
    inputs = [case.values(count) for count in case.uneven()]
    outputs = [case.blank(len(each)) for each in inputs]
    work = dist.all_gather(outputs, case.place(inputs[case.rank]), **case.options)
    case.expect(work, *zip(outputs, inputs, strict=True))


def all_gather_tensor(case):
    inputs, output = case.each(), case.blank(case.count * case.size)
    own = case.place(inputs[case.rank])
    if case.random.random() < 0.5:  # In place, as FSDP does it.
        own = output[case.rank * case.count :][: case.count].copy_(own)
    case.expect(all_gather_single(output, own, **case.options), (output, torch.cat(inputs)))


def all_gather_coalesced(case):
    inputs = [case.each(count) for count in (case.count, 3)]
    outputs = [[case.blank(len(each[0])) for each in inputs] for _ in case.everyone]
    work = dist.all_gather_coalesced(
        outputs, [case.place(each[case.rank]) for each in inputs], **case.options
    )
    case.expect(work, *((outputs[rank][i], inputs[i][rank]) for rank in case.everyone for i in range(2)))


def all_gather_tensor_coalesced(case):
    inputs = [case.each(count) for count in (case.count, 3)]
    outputs = [case.blank(len(each[0]) * case.size) for each in inputs]
    with dist._coalescing_manager(case.group):
        for output, each in zip(outputs, inputs, strict=True):
            all_gather_single(output, case.place(each[case.rank]), group=case.group)
    case.expect(None, *zip(outputs, map(torch.cat, inputs), strict=True))


def reduce_scatter_uneven(case):
    by_owner = [case.each(count) for count in case.uneven()]
    inputs = [case.place(each[case.rank]) for each in by_owner]
    output = case.blank(len(inputs[case.rank]))
    work = dist.reduce_scatter(output, inputs, case.op, **case.options)
    untouched = zip(inputs, (each[case.rank] for each in by_owner), strict=True)
    case.expect(work, (output, case.reduced(by_owner[case.rank])), *untouched)


def reduce_scatter_tensor(case):
    inputs = case.each(case.count * case.size)
    tensor = case.place(inputs[case.rank])
    own = slice(case.rank * case.count, (case.rank + 1) * case.count)
    output = case.random.choice([case.blank(), tensor[own], tensor[: case.count]])
    work = reduce_scatter_single(output, tensor, case.op, **case.options)
    case.expect(work, (output, case.reduced([each[own] for each in inputs])))


def reduce_scatter_tensor_coalesced(case):
    inputs = [case.each(count * case.size) for count in (case.count, 3)]
    outputs = [case.blank(case.count), case.blank(3)]
    with dist._coalescing_manager(case.group):
        for output, each in zip(outputs, inputs, strict=True):
            reduce_scatter_single(output, case.place(each[case.rank]), case.op, group=case.group)
    expected = [case.reduced(each).tensor_split(case.size)[case.rank] for each in inputs]
    case.expect(None, *zip(outputs, expected, strict=True))


def gather(case):
    inputs = case.each()
    outputs = [case.blank() for _ in inputs] if case.rank == case.root else None
    work = dist.gather(case.place(inputs[case.rank]), outputs, case.root, **case.options)
    case.expect(work, *zip(outputs or [], inputs, strict=False))


def scatter(case):
    inputs, output = case.each(), case.blank()
    parts = list(map(case.place, inputs)) if case.rank == case.root else None
    case.expect(dist.scatter(output, parts, case.root, **case.options), (output, inputs[case.rank]))


def all_to_all_uneven(case):
    sent = [[case.values(count) for count in case.uneven()] for _ in case.everyone]
    expected = [row[case.rank] for row in sent]
    outputs = [case.blank(len(each)) for each in expected]
    work = dist.all_to_all(outputs, list(map(case.place, sent[case.rank])), **case.options)
    case.expect(work, *zip(outputs, expected, strict=True))


def all_to_all_tensor(case):
    even = case.random.random() < 0.5
    sent = [case.each() if even else [case.values(count) for count in case.uneven()] for _ in case.everyone]
    own, expected = sent[case.rank], [row[case.rank] for row in sent]
    tensor = case.place(torch.cat(own))
    output = tensor if even and case.random.random() < 0.5 else case.blank(sum(map(len, expected)))
    splits = () if even else (list(map(len, expected)), list(map(len, own)))
    case.expect(
        dist.all_to_all_single(output, tensor, *splits, **case.options), (output, torch.cat(expected))
    )


def send_and_recv(case):
    sent, outputs = [case.each() for _ in case.everyone], [case.blank() for _ in case.everyone]
    batch = [
        dist.P2POp(dist.isend, case.place(sent[case.rank][peer]), peer, case.group) for peer in case.everyone
    ]
    batch += [dist.P2POp(dist.irecv, outputs[peer], peer, case.group) for peer in case.everyone]
    random.Random(case.rank).shuffle(batch)
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    case.expect(None, *zip(outputs, (row[case.rank] for row in sent), strict=True))


COLLECTIVES = [
    all_reduce,
    all_reduce_coalesced,
    broadcast,
    reduce,
    all_gather_uneven,
    all_gather_tensor,
    all_gather_coalesced,
    all_gather_tensor_coalesced,
    reduce_scatter_uneven,
    reduce_scatter_tensor,
    reduce_scatter_tensor_coalesced,
    gather,
    scatter,
    all_to_all_uneven,
    all_to_all_tensor,
    send_and_recv,
]
_IN_BLOCKS = (all_reduce, reduce, reduce_scatter_uneven)


@functools.cache
def first_ranks(size):
    return dist.new_group(range(size))


def check(collective, size, seed, device="cpu"):
    """Try `collective` at every kind of size on the first `size` ranks. Return the number of cases."""
    group = first_ranks(size)
    if dist.get_rank() >= size:
        return 0
    sizes = [*SIZES, *SIZES[1:4], *[LARGEST] * (collective in _IN_BLOCKS)]
    for index, limits in enumerate(sizes):
        collective(Case(f"{seed}/{collective.__name__}/{size}/{index}", limits, group, device))
    return len(sizes)
