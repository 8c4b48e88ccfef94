"""What this process has mapped."""

import contextlib
import os
import re
from pathlib import Path


def _mappings():
    """Each one's first line, addresses and resident bytes."""
    text = Path("/proc/self/smaps").read_text()
    for line, start, end, size in re.findall(
        r"^((\w+)-(\w+) .*)\n(?:.*\n)*?Rss: +(\d+)", text, re.M
    ):
        yield line, range(int(start, 16), int(end, 16)), int(size) << 10


def resident(name):
    return sum(size for line, _, size in _mappings() if name in line)


def heap_bytes():
    """What this process's shared tensors hold of the system's memory."""
    for path in Path("/proc/self/fd").iterdir():
        # Other threads open and close descriptors meanwhile.
        with contextlib.suppress(FileNotFoundError):
            if "ringlet-tensors" in os.readlink(path):
                return 512 * path.stat().st_blocks
    raise AssertionError("this process has no shared tensors")


def is_shared(tensor):
    """Whether its middle is in the heap of shared tensors."""
    middle = tensor.data_ptr() + tensor.nbytes // 2
    return any(middle in span and "ringlet-tensors" in line for line, span, _ in _mappings())
