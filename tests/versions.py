"""Marks for what an older torch cannot do with a backend that is written in Python."""

import pytest
import torch


def needs_torch(version, reason):
    return pytest.mark.skipif(torch.__version__ < version, reason=f"before {version}, {reason}")


HAS_DISPATCHER = torch.__version__ >= "2.14"
needs_dispatcher = needs_torch("2.14", "torch's dispatcher cannot reach a Python backend")
needs_cpu_split = needs_torch("2.16", "`split_group` needs a `device_id`, which must be a GPU")
needs_tls = needs_torch("2.16", "TCPStore has no TLS")
needs_replacement = needs_torch("2.14", "the variable must be set before torch is imported")
