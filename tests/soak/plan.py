"""A job and its fault, drawn from a seed."""

import random
from dataclasses import dataclass

STEPS, SAVE_EVERY = 30, 10
ONE_FILE = ("torch.save", "plain", "child", "background child")
COLLECTIVE = ("distributed", "asynchronous")
METHODS = (*ONE_FILE, "safetensors", *COLLECTIVE)
OF_A_RANK = ("segfault", "kill", "exception", "hang")
HEALING = ("pause", "outage", "freeze")


@dataclass(frozen=True)
class Plan:
    seed: int
    hosts: int
    ranks_per_host: int
    # Whether the script forks its ranks itself, in place of torchrun. The baseline always uses torchrun.
    forks: bool
    recover: bool
    spare: bool
    preflight: bool
    # The group's, in seconds.
    timeout: int
    method: str
    save_seconds: float
    every_rank_saves: bool
    # Whether a file is written under another name first.
    atomic: bool
    saves_on_sigterm: bool
    fault: str
    # A rank. A fault of a host strikes this rank's.
    victim: int
    # `delay` seconds after the first record of this event and step.
    trigger: tuple[str, int]
    delay: float
    lasts: float

    @property
    def size(self):
        return self.hosts * self.ranks_per_host

    @property
    def victim_host(self):
        return f"node{self.victim // self.ranks_per_host}"

    def __str__(self):
        how = [f"{self.hosts}x{self.ranks_per_host}", "fork" if self.forks else "torchrun", self.method]
        how += [name for name in ("atomic", "recover", "spare") if getattr(self, name)]
        lasts = f" for {self.lasts:.0f} s" if self.fault in HEALING else ""
        fault = "{}{} of rank {} at {} {}".format(self.fault, lasts, self.victim, *self.trigger)
        return f"{', '.join(how)}; {'no fault' if self.fault == 'none' else fault}"


def draw(seed):
    dice = random.Random(seed)
    fault = dice.choice([*OF_A_RANK, *HEALING, "outage", "sigterm", "sigterm", "power", "power", "none"])
    layouts = [(2, 1)] * 8 + [(2, 2), (3, 1)] + [(1, 2)] * (0 if fault in ("outage", "power") else 7)
    hosts, ranks_per_host = dice.choice(layouts)
    recover, method = dice.random() < 0.5, dice.choice(METHODS)
    victim, every_rank_saves = dice.randrange(hosts * ranks_per_host), dice.random() < 0.6
    save_seconds = 12.0 if dice.random() < 0.06 and fault != "hang" else round(dice.uniform(0.5, 3), 1)
    trigger, delay = ("begin", dice.choice([1, 2]) * SAVE_EVERY), dice.uniform(0, save_seconds)
    if dice.random() < 0.25:
        trigger, delay = ("step", dice.randrange(2, STEPS - 5)), dice.uniform(0, 0.1)
    elif fault in ("outage", "power") and method not in COLLECTIVE and dice.random() < 0.3:
        # A host goes away when its ranks are done, while rank 0 saves for the last time.
        victim, every_rank_saves = hosts * ranks_per_host - 1, False
        trigger, delay, save_seconds = ("finished", STEPS), 1.0, dice.choice([3.0, 16.0])
    return Plan(
        seed,
        hosts,
        ranks_per_host,
        forks=dice.random() < 0.5,
        recover=recover,
        spare=recover and hosts > 1 and dice.random() < (0.2 if fault in OF_A_RANK else 0.6),
        preflight=dice.random() < 0.1,
        timeout=25 if fault == "hang" else 70,
        method=method,
        save_seconds=save_seconds,
        every_rank_saves=every_rank_saves or method in COLLECTIVE,
        atomic=method in ONE_FILE and dice.random() < 0.3,
        saves_on_sigterm=method in ONE_FILE and save_seconds < 12 and dice.random() < 0.3,
        fault=fault,
        victim=victim,
        trigger=trigger,
        delay=round(delay, 2),
        lasts=round(dice.uniform(2, 23), 1),
    )
