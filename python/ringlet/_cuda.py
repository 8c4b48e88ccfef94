"""Where `_core` looks for CUDA's libraries, when a call first needs them."""

from importlib.util import find_spec
from pathlib import Path


def candidates() -> tuple[list[str], list[str]]:
    """For the driver and for NCCL, best first. One that is loaded already always wins."""
    # The wheel comes before the system's copy, which a later `import torch` might not work with.
    nvidia = find_spec("nvidia")
    roots = (nvidia and nvidia.submodule_search_locations) or []
    wheels = [str(Path(root, "nccl", "lib", "libnccl.so.2")) for root in roots]
    return ["libcuda.so.1"], [*wheels, "libnccl.so.2"]
