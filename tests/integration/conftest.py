"""What is built on `torch.distributed`, and the parts of it that are not collectives."""

import importlib

import pytest

from harness import World

# Every optimizer imports the first of these, which takes seconds: do it before the ranks fork.
for module in ("torch._dynamo", "torch.distributed.tensor", "ringlet._torch.registration"):
    importlib.import_module(module)


@pytest.fixture
def world():
    return World()
