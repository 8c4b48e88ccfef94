"""The conformance suite, with each call made on a Communicator."""

import pytest

from arrays.array_group import ArrayWorld
from conformance import test_messages, test_mismatches, test_properties, test_values

# A Communicator has no PREMUL_SUM, and DLPack cannot describe those dtypes.
ONLY_FOR_TORCH = ("premul_sum", "tensor_factor", "any_dtype")

globals().update(
    (name, test)
    for module in (test_messages, test_mismatches, test_properties, test_values)
    for name, test in vars(module).items()
    if name.startswith("test_") and not any(word in name for word in ONLY_FOR_TORCH)
)


@pytest.fixture
def world():
    return ArrayWorld()
