"""GPUs for tests: the stand-in library, or with `--gpu` a real one.

A test takes the fixture `on_gpus`. `@on_gpus(3)` runs a function on three ranks, each a process
with a "ringlet" group, and passes it a `Rig`. The conformance suite gets a `GpuWorld`.
"""

import pytest

pytest.register_assert_rewrite(*(f"{__name__}.{name}" for name in ["fake", "steps"]))
