"""A test host that has a simulated machine in it."""

import os
import sys
import time

from tests.gpu.simulator import software
from tests.gpu.simulator.cards import InstalledCard

_CONDITIONS = {
    *("gigaflops", "clock_events", "lanes", "replays_a_second"),
    *("uncorrected", "remapped", "remapping_failed", "recovery_action", "lost", "hangs"),
}


class SimulatedNode:
    """Puts `machine` into a test host or a container. Use it wherever a test host goes.

    With no `torch_release`, programs get the tests' own Python. `nccl` is the release of libnccl that they
    find: by default the newest, or torch's own. Another than torch's own is preloaded, as users do it.
    """

    def __init__(self, host, machine, directory, torch_release=None, nccl=None):
        self._host, self._directory, self._memlock = host, directory, machine.memlock
        self._torch_release = torch_release
        self.gpus = machine.gpus - len(machine.hidden)
        directory.mkdir(exist_ok=True)
        (directory / "hardware").write_text(machine.describe(host.name))
        (directory / "states").write_bytes(bytes(machine.gpus))
        (fabric := host.network_directory / "fabric").mkdir(exist_ok=True)
        (directory / "fabric").symlink_to(fabric)
        machine.write_sysfs(root := directory / "sys")
        self._cards = [
            InstalledCard(card, number, host, directory) for number, card in enumerate(machine.cards)
        ]
        host.sh(
            f"mkdir {root}/class/net; mount --bind /sys/class/net {root}/class/net;"
            f"mount --rbind {root}/class /sys/class; mount --bind {root}/module /sys/module;"
            f"mount --bind {root}/bus/pci/devices /sys/bus/pci/devices;"
            "mount -t tmpfs driver /proc/driver; mkdir /proc/driver/nvidia"
        )

        # torch finds its own CUDA runtime and libnccl by their paths, which only preloading overrides.
        searched, preloaded = [software.LIBRARIES], [software.LIBRARIES / "libcuda.so.1"]
        if not torch_release:
            searched.append(software.libnccl(nccl or software.nccl_releases()[-1]).parent)
        elif nccl:
            preloaded.append(software.libnccl(nccl))
        programs = software.programs(torch_release) if torch_release else os.path.dirname(sys.executable)
        self.python = f"{programs}/python"
        self._env = {
            "SIMULATED_MACHINE": directory,
            "LD_LIBRARY_PATH": ":".join(map(str, searched)),
            "LD_PRELOAD": ":".join(map(str, preloaded)),
            "PATH": f"{programs}:{os.environ['PATH']}",
            "PYTHONPATH": software.CHECKOUT / "src",
            "OMP_NUM_THREADS": 1,
        }

    def __getattr__(self, name):
        return getattr(self._host, name)

    def command(self, *argv, cwd=None):
        limits = []
        if self._memlock:
            limits += ["prlimit", "--memlock={}:{}".format(*self._memlock)]
            limits += ["setpriv", "--bounding-set=-ipc_lock,-sys_resource"]
        settings = [f"{name}={value}" for name, value in self._env.items()]
        return self._host.command(*limits, "env", *settings, *argv, cwd=cwd)

    def downgrade_nccl(self):
        """Puts NCCL 2.21.5, which torch 2.5 and 2.6 brought, in the place of torch's own."""
        self.sh(f"mount --bind {software.libnccl('2.21.5')} {software.libnccl_of(self._torch_release)}")
        self._env["LD_PRELOAD"] += f":{software.LIBRARIES}/libabsent_calls.so"

    def stop_gpu(self, gpu, *, after_sending=False):
        """It finishes nothing more, silently: from now, or once its peers have its next collective."""
        with (self._directory / "states").open("r+b") as file:
            file.seek(gpu)
            file.write(b"\2" if after_sending else b"\1")

    def set_gpu(self, gpu, **condition):
        """From now on the GPU is healthy but for `condition`. docs/simulator.md lists the names."""
        assert condition.keys() <= _CONDITIONS, condition
        draft = self._directory / "gpu.draft"
        draft.write_text("".join(f"{name} {float(value)}\n" for name, value in condition.items()))
        draft.replace(self._directory / f"gpu-{gpu}")

    def set_card_speed(self, card, megabytes_a_second):
        """Nothing in sysfs shows it."""
        self._cards[card].set_speed(megabytes_a_second)

    def kill_card(self, card, *, silently=False):
        """Its port goes down. Or it stays ACTIVE, and loses all traffic."""
        if silently:
            self._cards[card].set_silent(True)
        else:
            self._cards[card].set_link(up=False)

    def revive_card(self, card):
        self._cards[card].set_silent(False)
        self._cards[card].set_link(up=True)

    def flap_card(self, card, seconds):
        """Its port is down for that long. At NCCL's defaults, transfers outlast one second of that."""
        self.kill_card(card)
        time.sleep(seconds)
        self.revive_card(card)

    def fail_once(self, card):
        """The next queue pair that sends through it gets no answer."""
        self._cards[card].fail_once()
