"""What the kernel says about the calling process's sockets and its host's traffic."""

import contextlib
import fcntl
import os
import socket
import struct
import termios
from pathlib import Path

LISTENING, ESTABLISHED = "0A", "01"
BYTES_ACKED_OFFSET = 120


def _endpoint(text):
    words, port = text.split(":")
    packed = b"".join(struct.pack("I", int(words[i : i + 8], 16)) for i in range(0, len(words), 8))
    family = socket.AF_INET if len(packed) == 4 else socket.AF_INET6
    return socket.inet_ntop(family, packed).removeprefix("::ffff:"), int(port, 16)


def tcp_sockets(state):
    """The (local, remote) ends of this process's TCP sockets in `state`."""
    mine = set()
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            mine.add(os.readlink(descriptor))
    tables = [table.read_text() for table in Path("/proc/self/net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    rows = [row for row in rows if row[3] == state and f"socket:[{row[9]}]" in mine]
    return [(_endpoint(row[1]), _endpoint(row[2])) for row in rows]


def tcp_bytes_sent():
    """What each of this process's TCP streams has taken so far, by its (local, remote) ends."""
    sent = {}
    for descriptor in sorted(map(int, os.listdir("/proc/self/fd"))):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stream = socket.socket(fileno=descriptor)
            stack.callback(stream.detach)
            info = stream.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
            acknowledged = struct.unpack_from("Q", info, BYTES_ACKED_OFFSET)[0]
            waiting = struct.unpack("i", fcntl.ioctl(stream, termios.TIOCOUTQ, bytes(4)))[0]
            sent[stream.getsockname(), stream.getpeername()] = acknowledged + waiting
    return sent


def bytes_received(interface="eth0"):
    rows = (line.split() for line in Path("/proc/self/net/dev").read_text().splitlines())
    return next(int(row[1]) for row in rows if row[0] == f"{interface}:")
