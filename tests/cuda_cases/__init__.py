"""The conformance cases for CUDA tensors. They run on the fake library and on a real GPU.

A case takes the fixture `on_gpus`. `@on_gpus(3)` runs a function on three ranks, each a process
with a "ringlet" group, and passes it a rig: see `rigs.py`.
"""

import pytest

pytest.register_assert_rewrite(*(f"{__name__}.{n}" for n in ["collectives", "faults", "streams"]))
