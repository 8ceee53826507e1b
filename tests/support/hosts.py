"""Test hosts: namespaces with their own network, hostname, /etc/hosts and /dev/shm, joined by a bridge.

A `cat` that reads from the test process holds each set of namespaces, so none outlives the test run.
The hosts have no default route: their traffic cannot leave the bridge.
"""

import contextlib
import functools
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path


@functools.cache
def why_no_namespaces():
    """The reason why this machine cannot make test hosts, or an empty string."""
    for program in ("unshare", "nsenter", "ip", "nft"):
        if not shutil.which(program):
            return f"test hosts need {program}"
    if subprocess.run(["unshare", "--net", "--mount", "--uts", "true"], capture_output=True).returncode:
        return "test hosts need the privilege to make namespaces (run as root)"
    return ""


class Namespaces:
    python = sys.executable

    def __init__(self, unshare=("unshare", "--net", "--mount", "--uts")):
        self._holder = subprocess.Popen(
            [*unshare, "sh", "-c", "echo; exec cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._holder.stdout.readline(), "unshare failed"
        self.pid = self._holder.pid

    def command(self, *argv, cwd=None):
        """The command line that runs `argv` here. It keeps its process id."""
        enter = ["nsenter", f"--target={self.pid}", "--net", "--mount", "--uts"]
        return [*enter, "env", f"--chdir={cwd or os.getcwd()}", *map(str, argv)]

    def sh(self, script, stdin=None):
        done = subprocess.run(self.command("sh", "-ec", script), input=stdin, capture_output=True, text=True)
        assert done.returncode == 0, f"{script}: {done.stderr}"
        return done.stdout

    def processes(self):
        """The ids of the live processes that a test started here."""
        mine = os.readlink(f"/proc/{self.pid}/ns/net")
        found = []
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.readlink(entry / "ns/net") == mine and int(entry.name) != self.pid:
                    found.append(int(entry.name))
        return found

    def kill_processes(self):
        for pid in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def close(self):
        self.kill_processes()
        self._holder.kill()
        self._holder.communicate()


class Host(Namespaces):
    """One machine: `name` resolves to `address`, which is on `eth0`."""

    def __init__(self, name, address, hosts_file):
        super().__init__()
        self.name, self.address, self.hosts_file = name, address, hosts_file
        self.network_directory = hosts_file.parent
        self._containers = []

    def container(self):
        """A container on the host's network, as a Kubernetes pod with `hostNetwork` is."""
        self._containers.append(Container(self))
        return self._containers[-1]

    def close(self):
        for container in self._containers:
            container.close()
        super().close()

    def allow_inbound_only(self, *ports):
        """Drop every new inbound connection but those to `ports`, as a cloud firewall does."""
        opened = "".join(f"tcp dport {port} accept; " for port in ports)
        self.nft(
            "table inet firewall { chain input { type filter hook input priority 0; policy drop; "
            f"iif lo accept; ct state established,related accept; {opened}}}; }}"
        )

    def lose_power(self):
        """Its processes end, and no peer hears of that."""
        self.sh("ip link set eth0 down")
        self.kill_processes()

    def nft(self, rules):
        self.sh("nft -f -", stdin=rules + "\n")

    def resolve(self, name, address):
        """Make `name` resolve to `address` on this host alone."""
        kept = [line for line in self.hosts_file.read_text().splitlines() if name not in line.split()]
        self.hosts_file.write_text("\n".join([*kept, f"{address} {name}", ""]))


class Container(Namespaces):
    """It has its host's name and interfaces, and mounts of its own."""

    def __init__(self, host):
        super().__init__(host.command("unshare", "--mount"))
        self.name, self.address, self.network_directory = host.name, host.address, host.network_directory
        self.sh("mount -t tmpfs shm /dev/shm")

    def processes(self):
        """They count as the host's."""
        return []


class Network:
    """`count` hosts, node0 to nodeN, on one bridge. The far end of node0's link is `switch`'s `port0`."""

    def __init__(self, count, directory):
        self.switch = Namespaces()
        self.switch.sh("ip link add bridge0 type bridge; ip link set bridge0 up")
        addresses = {f"node{index}": f"198.18.0.{index + 1}" for index in range(count)}
        table = "127.0.0.1 localhost\n" + "".join(f"{ip} {name}\n" for name, ip in addresses.items())
        # Names come from the hosts file alone: a lookup must not wait for a name server.
        (directory / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        self.hosts = []
        for index, (name, address) in enumerate(addresses.items()):
            host = Host(name, address, directory / f"{name}.hosts")
            self.hosts.append(host)
            host.hosts_file.write_text(table)
            self.switch.sh(
                f"ip link add port{index} type veth peer name eth0 netns {host.pid};"
                f"ip link set port{index} master bridge0 up"
            )
            host.sh(
                f"hostname {name}; mount --bind {host.hosts_file} /etc/hosts;"
                f"mount --bind {directory}/nsswitch.conf /etc/nsswitch.conf;"
                "mount -t tmpfs shm /dev/shm; mount -t sysfs sys /sys; ip link set lo up;"
                f"ip link set eth0 addrgenmode none; ip address add {address}/24 dev eth0;"
                "ip link set eth0 up"
            )

    def close(self):
        for namespaces in (*self.hosts, self.switch):
            namespaces.close()
