"""Separate hosts on one machine: network namespaces, joined by a bridge in one more.

Nothing is changed in the machine's own namespace, and no host has a route out of the test's
network. A namespace is held by a process that ends with this one, so nothing can be left behind.
"""

import ctypes
import functools
import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

SEARCH_PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/sbin"])
IP = shutil.which("ip", path=SEARCH_PATH)


@functools.cache
def unavailable():
    """Why hosts cannot be made here, or None if they can."""
    if not (IP and shutil.which("unshare") and shutil.which("nsenter")):
        return "making hosts needs ip, unshare and nsenter (iproute2 and util-linux)"
    try:
        with Network(1):
            return None
    except (OSError, RuntimeError) as error:
        return f"this user may not make network namespaces: {error}"


def excuse():
    """As `unavailable`, for a test that would be left out. In CI none may be."""
    reason = unavailable()
    if reason and os.environ.get("CI"):
        raise RuntimeError(f"CI must run the tests of several hosts, but {reason}")
    return reason


class Namespace:
    """Its own network, host name and mounts."""

    def __init__(self, stack):
        command = ["unshare", "--net", "--uts", "--mount", "sh", "-c", "echo; exec cat"]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        holder = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
        stack.callback(holder.kill)
        if not holder.stdout.readline():
            raise RuntimeError(holder.stderr.read().strip())
        self.pid = holder.pid

    def command(self, *arguments):
        """The command line that runs `arguments` here."""
        inside = ["--net", "--uts", "--mount", f"--wdns={os.getcwd()}"]
        return ["nsenter", f"--target={self.pid}", *inside, *map(str, arguments)]

    def run(self, *arguments, script=None):
        done = subprocess.run(
            self.command(*arguments), input=script, text=True, capture_output=True
        )
        if done.returncode:
            raise RuntimeError(f"{arguments}: {done.stderr.strip()}")
        return done.stdout

    def ip(self, *commands):
        self.run(IP, "-batch", "-", script="\n".join(commands))

    def enter(self):
        """Moves the calling process here. It must have only one thread."""
        directory, libc = os.getcwd(), ctypes.CDLL(None, use_errno=True)
        for kind in ("net", "uts", "mnt"):
            with open(f"/proc/{self.pid}/ns/{kind}") as namespace:
                if libc.setns(namespace.fileno(), 0):
                    raise OSError(ctypes.get_errno(), f"cannot enter the {kind} namespace")
        os.chdir(directory)


class Host(Namespace):
    """`node<number>`, with `eth0` on the first network and `eth1` on the second."""

    def __init__(self, stack, number):
        super().__init__(stack)
        self.number = number
        self.name = f"node{number}"

    def address(self, interface="eth0", *, ipv6=False):
        network, last = int(interface[-1]), self.number + 1
        return f"fd77:{network + 1}::{last}" if ipv6 else f"10.77.{network}.{last}"

    def port(self, interface="eth0"):
        """The name of this interface's other end, on the switch."""
        return f"{self.name}{interface}"

    def mac(self, interface):
        return f"02:77:00:00:0{interface[-1]}:{self.number:02x}"


class Network(ExitStack):
    """`count` hosts. As on Debian, each one's own name resolves to 127.0.1.1."""

    def __init__(self, count):
        super().__init__()
        self.count = count

    def __enter__(self):
        try:
            self.directory = Path(self.enter_context(tempfile.TemporaryDirectory()))
            self.switch = Namespace(self)
            self.switch.ip(*(f"link add name br{network} up type bridge" for network in (0, 1)))
            self.hosts = [Host(self, number) for number in range(self.count)]
            for host in self.hosts:
                self._connect(host)
                self._name(host)
        except BaseException:
            self.close()
            raise
        return self

    def _connect(self, host):
        commands = ["link set lo up"]
        for interface in ("eth0", "eth1"):
            self.switch.ip(
                f"link add name {host.port(interface)} master br{interface[-1]} up type veth "
                f"peer name {interface} address {host.mac(interface)} netns {host.pid}"
            )
            commands += [
                f"address add {host.address(interface)}/24 dev {interface}",
                f"link set {interface} up",
            ]
            if os.path.exists("/proc/net/if_inet6"):
                address = host.address(interface, ipv6=True)
                commands.append(f"address add {address}/64 dev {interface} nodad")
        host.ip(*commands, "route add default dev eth0")

    def _name(self, host):
        lines = ["127.0.0.1 localhost"]
        lines += [f"{'127.0.1.1' if h is host else h.address()} {h.name}" for h in self.hosts]
        table = self.directory / host.name
        table.write_text("\n".join(lines) + "\n")
        # With no name server but its own loopback, a host's failed look-ups fail at once.
        resolver = self.directory / "resolver"
        resolver.write_text("nameserver 127.0.0.1\n")
        script = 'mount --bind "$1" /etc/hosts && echo "$3" > /proc/sys/kernel/hostname'
        script += ' && { [ ! -e /etc/resolv.conf ] || mount --bind "$2" /etc/resolv.conf; }'
        host.run("sh", "-c", script, "sh", table, resolver, host.name)

    def unplug(self, host, interface="eth0"):
        """Drops all of a host's packets, and tells nobody."""
        self.switch.ip(f"link set {host.port(interface)} nomaster")

    def plug(self, host, interface="eth0"):
        self.switch.ip(f"link set {host.port(interface)} master br{interface[-1]}")
