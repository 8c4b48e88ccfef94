"""The CUDA engine on the fake library, which `cargo` builds from crates/ringlet-fake-cuda."""

import functools
import json
import subprocess
from pathlib import Path

import pytest

from cuda_cases.rigs import FakeRig, launcher


@pytest.fixture(scope="session")
def fake_library():
    command = ["cargo", "build", "--package", "ringlet-fake-cuda", "--message-format", "json"]
    built = subprocess.run(command, cwd=Path(__file__).parent, stdout=subprocess.PIPE, check=True)
    artifacts = (json.loads(line).get("filenames", []) for line in built.stdout.splitlines())
    return next(name for names in artifacts for name in names if name.endswith("fake_cuda.so"))


@pytest.fixture
def on_gpus(fake_library):
    return launcher(functools.partial(FakeRig, library=fake_library))
