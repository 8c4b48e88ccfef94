"""What a container adds to a host: pids, mounts and a user of its own."""

import contextlib
import ctypes
import os

CLONE_NEWNS, CLONE_NEWUTS, CLONE_NEWIPC, CLONE_NEWPID = 0x20000, 0x4000000, 0x8000000, 0x20000000
MS_REC_PRIVATE = 0x44000
_libc = ctypes.CDLL(None, use_errno=True)


def _call(name, *arguments):
    if getattr(_libc, name)(*arguments):
        raise OSError(ctypes.get_errno(), f"{name} failed")


@contextlib.contextmanager
def new_pid_namespace():
    """The one process that is forked in the block is pid 1 of a namespace of its own."""
    with open("/proc/self/ns/pid") as own:
        _call("unshare", CLONE_NEWPID)
        try:
            yield
        finally:
            _call("setns", own.fileno(), CLONE_NEWPID)


def isolate(name):
    """Gives the calling process its own host name, IPC, /proc, and a /dev/shm of one page."""
    _call("unshare", CLONE_NEWNS | CLONE_NEWUTS | CLONE_NEWIPC)
    _call("mount", None, b"/", None, MS_REC_PRIVATE, None)
    _call("mount", b"proc", b"/proc", b"proc", 0, None)
    _call("mount", b"shm", b"/dev/shm", b"tmpfs", 0, b"size=4k")
    _call("sethostname", name.encode(), len(name))


def become_user(uid):
    """For good. Python's own files may be out of that user's reach, so import all beforehand."""
    os.setgroups([])
    os.setresgid(uid, uid, uid)
    os.setresuid(uid, uid, uid)
