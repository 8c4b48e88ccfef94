"""A group's CUDA engine, for every front end. Nothing touches CUDA until a call needs it."""

import threading
from importlib.util import find_spec
from pathlib import Path

from ringlet import _core, _lifetime


def candidates() -> tuple[list[str], list[str]]:
    """Where to look for the driver and for NCCL. One that is loaded already always wins."""
    # The wheel comes before the system's copy, which a later `import torch` might not work with.
    nvidia = find_spec("nvidia")
    roots = (nvidia and nvidia.submodule_search_locations) or []
    wheels = [str(Path(root, "nccl", "lib", "libnccl.so.2")) for root in roots]
    return ["libcuda.so.1"], [*wheels, "libnccl.so.2"]


def libraries(front: _core.Front) -> _core.CudaLibraries:
    return _core.CudaLibraries(front, *candidates())


class LazyEngine:
    """The engine of `group` for the first GPU that it is asked for. It refuses any other."""

    def __init__(self, group: _core.Group, front: _core.Front, *, stream_ordered: bool) -> None:
        self.made: _core.CudaEngine | None = None
        self._group = group
        self._front = front
        self._stream_ordered = stream_ordered
        self._lock = threading.Lock()

    def on(self, gpu: int) -> _core.CudaEngine:
        with self._lock:
            if self.made is None:
                loaded = libraries(self._front)
                self.made = _core.CudaEngine(self._group, loaded, gpu, self._stream_ordered)
            return self.made

    def close(self) -> None:
        if self.made is not None:
            self.made.close(not _lifetime.is_exiting())
