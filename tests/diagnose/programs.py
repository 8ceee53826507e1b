"""Random programs of collectives, sends and receives, and a model of ranks that run them.

A rank's CPU issues operations ahead of its stream, which runs them in order. An operation ends on a rank once
the members that it needs have reached it. What the ranks have done is written as a recorder would write it.
"""

from dataclasses import dataclass, field

from rankup.ingest.flight import read_record
from rankup.job.stacks import Frame
from rankup.job.state import JobState, RankSnapshot

OWN_CODE = (Frame("/job/train.py", 7, "load_batch", "rows = read(shard)"),)
SYNCHRONIZING = (*OWN_CODE, Frame("/env/site-packages/torch/cuda/__init__.py", 1, "synchronize"))
IN_A_CALL = (*OWN_CODE, Frame("/env/site-packages/torch/distributed/distributed_c10d.py", 1, "all_reduce"))
CALLER = [{"filename": "/job/train.py", "line": 9, "name": "step"}]
BATCH_CALLER = [
    {"filename": "/env/site-packages/torch/c10d.py", "line": 1, "name": "batch_isend_irecv"},
    *CALLER,
]
SYMMETRIC = ("all_reduce", "_all_gather_base", "_reduce_scatter_base", "all_to_all")


@dataclass(eq=False)
class Operation:
    group: str
    name: str
    size: int
    # For each rank in it, the ranks that must have reached it before it ends there.
    needs: dict
    transfers: list = field(default_factory=list)
    reached: set = field(default_factory=set)


class Job:
    def __init__(self, random):
        self.random, self.size = random, random.randint(2, 6)
        self.backend = random.choice(["nccl", "nccl2", "gloo"])
        self.queue = 1 if self.backend == "gloo" else random.choice([1, 3, 30])
        ranks = range(self.size)
        self.groups = {"0": list(ranks)}
        for name in "123"[: random.randint(0, 3)]:
            self.groups[name] = sorted(random.sample(ranks, random.randint(2, self.size)))
        operations = [self._draw() for _ in range(random.randint(1, 10))]
        self.programs = [[each for each in operations if rank in each.needs] for rank in ranks]
        self.issued, self.finished = [0] * self.size, [0] * self.size
        # Faults, by rank: where its CPU or GPU goes no further, and the operation that it gives another size.
        self.cpu_stops, self.gpu_stops, self.strays, self.exited = {}, {}, {}, set()

    def _draw(self):
        random = self.random
        group = random.choice(list(self.groups))
        members, size, small = self.groups[group], random.randint(1, 3), random.random() < 0.5
        name = random.choice([*SYMMETRIC, "broadcast", "send", "send", "batch"])
        if name in SYMMETRIC:
            return Operation(group, name, size, dict.fromkeys(members, frozenset(members)))
        if name == "broadcast":
            # Along a chain. A small message waits in a buffer for its receiver.
            needs = {rank: set(members[: at + (1 if small else 2)]) for at, rank in enumerate(members)}
            return Operation(group, name, size, needs)
        chosen = random.sample(members, 2 if name == "send" else random.randint(2, len(members)))
        transfers = list(zip(chosen, chosen[1:] + chosen[:1] * (name == "batch"), strict=False))
        needs = {rank: set() for rank in chosen}
        for sender, receiver in transfers:
            needs[receiver].add(sender)
            if not small:
                needs[sender].add(receiver)
        return Operation(group, name, size, needs, transfers)

    def run(self, steps=float("inf")):
        """The order of the moves stands for the delays: a rank that is not chosen is slow."""
        moves = [(move, rank) for move in (self._issue, self._execute) for rank in range(self.size)]
        moved = True
        while moved and steps > 0:
            moved = False
            for move, rank in self.random.sample(moves, len(moves)):
                if move(rank):
                    moved, steps = True, steps - 1
                    if steps <= 0 or (steps < 99 and self.random.random() < 0.5):
                        break

    def _issue(self, rank):
        issued, end = self.issued[rank], self.cpu_stops.get(rank, len(self.programs[rank]))
        if issued < end and issued - self.finished[rank] < self.queue:
            self.issued[rank] += 1
            return True
        return False

    def _execute(self, rank):
        at = self.finished[rank]
        if at == self.issued[rank]:
            return False
        operation = self.programs[rank][at]
        if rank not in operation.reached:
            operation.reached.add(rank)
            return True
        broken = self.gpu_stops.get(rank) == at or operation in self.strays.values()
        if broken or not operation.needs[rank] <= operation.reached:
            return False
        self.finished[rank] += 1
        return True

    def state(self):
        return JobState.of(map(self._snapshot, range(self.size)))

    def _snapshot(self, rank):
        issued, unfinished = self.issued[rank], self.issued[rank] - self.finished[rank]
        at_the_end = issued == len(self.programs[rank])
        frames = OWN_CODE
        if unfinished and (unfinished == self.queue or at_the_end or rank in self.exited):
            frames = IN_A_CALL if self.backend == "gloo" else SYNCHRONIZING
        exited = not unfinished and (at_the_end or rank in self.exited)
        record = read_record([{"entries": list(self._entries(rank))}], self.groups)
        return RankSnapshot(
            rank,
            state="finished" if exited else "running",
            frames=() if exited else frames,
            collectives=record.collectives,
            groups=record.groups,
        )

    def _entries(self, rank):
        collectives, messages = dict.fromkeys(self.groups, 0), dict.fromkeys(self.groups, 0)
        for at, operation in enumerate(self.programs[rank][: self.issued[rank]]):
            group, done = operation.group, at < self.finished[rank]
            (messages if operation.transfers else collectives)[group] += 1
            place = self.groups[group].index
            names = [f"send {place(rank)}->{place(to)}" for by, to in operation.transfers if by == rank]
            names += [f"recv {place(rank)}<-{place(by)}" for by, to in operation.transfers if to == rank]
            entries = [(name, done) for name in names or [operation.name]]
            if operation.name == "batch" and self.backend == "nccl":
                entries = [*((name, False) for name in names), ("coalesced", done)]
            for name, completed in entries:
                yield {
                    "process_group": (group, "undefined"),
                    "collective_seq_id": collectives[group],
                    "p2p_seq_id": messages[group],
                    "is_p2p": name in names,
                    "profiling_name": f"{self.backend}:{name}",
                    "input_sizes": [[operation.size + (self.strays.get(rank) is operation)]],
                    "input_dtypes": ["Float"],
                    "state": "completed" if completed else "scheduled",
                    "retired": completed,
                    "frames": BATCH_CALLER if operation.name == "batch" else CALLER,
                }
