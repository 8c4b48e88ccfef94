"""What containers, sandboxes and limits do to a process. Each function confines its caller."""

import contextlib
import ctypes
import errno
import os
import platform
import resource
import signal
import struct
import tempfile
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import ringlet
from harness import World, run_processes
from hosts import namespaces

LIBC = ctypes.CDLL(None, use_errno=True)
NEW = {"mount": 1 << 17, "uts": 1 << 26, "ipc": 1 << 27, "user": 1 << 28, "pid": 1 << 29}
SYSCALLS = {
    "x86_64": {"memfd_create": 319, "bind": 49},
    "aarch64": {"memfd_create": 279, "bind": 200},
}
PR_SET_PDEATHSIG, PR_SET_DUMPABLE, PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS = 1, 4, 22, 38


def needs_root():
    if reason := namespaces.excuse():
        pytest.skip(reason)


def libc(name, *arguments):
    arguments = [ctypes.c_ulong(it) if isinstance(it, int) else it for it in arguments]
    if getattr(LIBC, name)(*arguments):
        raise OSError(ctypes.get_errno(), name)


def become(user):
    os.setgid(user)
    os.setuid(user)


def own_pids():
    """Goes on as process 1 of a new namespace, while its parent waits and passes on its status."""
    libc("unshare", NEW["pid"])
    if child := os.fork():
        os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    libc("prctl", PR_SET_PDEATHSIG, int(signal.SIGKILL))
    assert os.getpid() == 1


@contextlib.contextmanager
def new_pid_namespace():
    """The one process that is forked in the block is process 1 of a namespace of its own."""
    with open("/proc/self/ns/pid") as own:
        libc("unshare", NEW["pid"])
        try:
            yield
        finally:
            libc("setns", own.fileno(), NEW["pid"])


def contain(name):
    """The rest of a container, for a process that was forked into `new_pid_namespace`."""
    assert os.getpid() == 1
    own_mounts_and_name(name)
    libc("mount", b"proc", b"/proc", b"proc", 0, None)


def own_users(inside=None):
    """Its user is `inside` in a new namespace, or has no number there."""
    outside = os.geteuid()
    libc("prctl", PR_SET_DUMPABLE, 1)
    libc("unshare", NEW["user"])
    if inside is not None:
        with open("/proc/self/uid_map", "w") as table:
            table.write(f"{inside} {outside} 1")
        assert os.geteuid() == inside


def own_mounts_and_name(name):
    libc("unshare", NEW["mount"] | NEW["uts"] | NEW["ipc"])
    recursive_and_private = 1 << 14 | 1 << 18
    libc("mount", None, b"/", None, recursive_and_private, None)
    libc("mount", b"none", b"/dev/shm", b"tmpfs", 0, b"size=4k")
    libc("sethostname", name.encode(), len(name))


def hide_proc():
    own_mounts_and_name("bare")
    libc("mount", b"none", b"/proc", b"tmpfs", 0, None)
    assert not os.listdir("/proc")


def refuse(syscall):
    """A seccomp filter for this thread and those that it starts."""
    load_number, jump_if_equal, give = 0x20, 0x15, 0x06
    steps = [
        (load_number, 0, 0, 0),
        (jump_if_equal, 0, 1, SYSCALLS[platform.machine()][syscall]),
        (give, 0, 0, 0x0005_0000 | errno.EPERM),
        (give, 0, 0, 0x7FFF_0000),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    libc("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    libc("prctl", PR_SET_SECCOMP, 2, struct.pack("HP", len(steps), ctypes.addressof(code)))


def use_up_descriptors(*, but=0, hard=True):
    """Lowers the limit and opens files until only `but` more fit. Returns the files."""
    limit = max(map(int, os.listdir("/proc/self/fd"))) + 64
    ceiling = limit if hard else resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, ceiling))
    files = []
    with pytest.raises(OSError, match="Too many open files"):
        files.extend(iter(lambda: os.open(os.devnull, os.O_RDONLY), None))
    for _ in range(but):
        os.close(files.pop())
    return files


def run_confined(size, confine, function, placement="shm"):
    """`confine(rank)`, init, and `function(rank)`; or the error of init. No wait times out."""
    with tempfile.NamedTemporaryFile() as file:
        os.chmod(file.name, 0o666)

        def main(rank):
            os.environ.update(World(placement).environment(rank))
            confine(rank)
            store, hour = dist.FileStore(file.name, -1), timedelta(hours=1)
            try:
                dist.init_process_group("ringlet", None, hour, size, rank, store)
            except ringlet.Error as error:
                return error
            result = function(rank)
            dist.destroy_process_group()
            return result

        return run_processes(size, main)


def pass_around(group=None, count=1):
    """Each rank sends to the next, and checks what the one before has sent."""
    rank, size = dist.get_rank(), dist.get_world_size()
    send = dist.isend(torch.full((count,), rank), (rank + 1) % size, group)
    dist.recv(got := torch.full((count,), -1), (rank - 1) % size, group)
    send.wait()
    assert got.eq((rank - 1) % size).all()


def exercise(rank):
    """Collectives and messages, here and in a new group. Returns the ranks that share memory."""
    for group in (None, dist.new_group()):
        for count in (1, 100_000):
            dist.all_reduce(total := torch.full((count,), 10**rank), group=group)
            assert total.eq(int("1" * dist.get_world_size())).all()
            pass_around(group, count)
    return [peer for peer, it in ringlet.status().peers.items() if it.transport == "shm"]
