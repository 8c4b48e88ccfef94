"""What a bug report needs to know of one process's installation, machine and settings."""

import contextlib
import ctypes
import os
import platform
from collections.abc import Iterator
from dataclasses import dataclass, field

from ringlet import _core, _cuda
from ringlet._errors import make_error
from ringlet._options import known_variables, unknown_variables


@dataclass
class Findings:
    """A problem would stop a job, and a warning would not."""

    facts: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @contextlib.contextmanager
    def trying(self, what: str) -> Iterator[None]:
        """Whatever goes wrong in the block is a problem, and the examination goes on."""
        try:
            yield
        except Exception as error:
            self.problems.append(f"{what}: {error.__cause__ or error}")


def examine() -> Findings:
    found = Findings(warnings=unknown_variables())
    found.facts = {
        "ringlet": _core.__version__,
        "Python": platform.python_version(),
        "system": platform.platform(),
        "vector instructions": _core.instruction_set(),
        "usable cores": f"{_core.usable_cores()} of {os.cpu_count()}",
    }
    with found.trying("torch"):
        _examine_torch(found)
        found.facts["NCCL"] = _describe_nccl()
        with found.trying("CUDA"):
            _examine_gpus(found)
    with found.trying("settings"):
        _examine_settings(found)
        with found.trying("address"):
            choose_address(found, [])
    return found


def choose_address(found: Findings, peers: list[str]) -> str:
    """The address that this rank would advertise, which is also noted with its reason."""
    ip, why = _core.choose_address(os.environ.get("MASTER_ADDR"), peers)
    found.facts["address"] = f"{ip} ({why})"
    return ip


def _examine_torch(found: Findings) -> None:
    import torch
    import torch.distributed as dist

    found.facts["torch"] = str(torch.__version__)
    is_found = dist.is_available() and dist.is_backend_available("ringlet")
    found.facts["backend"] = "torch finds it" if is_found else "torch does not find it"
    if not dist.is_available():
        found.problems.append("this torch was built without torch.distributed; install another")
    elif not is_found:
        found.problems.append(
            "torch does not find the backend; install ringlet with pip where torch is, and leave "
            "TORCH_DEVICE_BACKEND_AUTOLOAD unset"
        )


def _describe_nccl() -> str:
    """The copy that the engine would use: one that is loaded already, or else the first."""
    for mode in (os.RTLD_NOLOAD, os.RTLD_LOCAL):
        for path in _cuda.candidates()[1]:
            with contextlib.suppress(OSError, AttributeError):
                code = ctypes.c_int()
                ctypes.CDLL(path, mode).ncclGetVersion(ctypes.byref(code))
                major, rest = divmod(code.value, 10000)
                return f"{major}.{rest // 100}.{rest % 100} ({path})"
    return "none"


def _examine_gpus(found: Findings) -> None:
    import torch

    names = [torch.cuda.get_device_name(gpu) for gpu in range(torch.cuda.device_count())]
    counts = [f"{names.count(name)} x {name}" for name in dict.fromkeys(names)]
    found.facts["GPUs"] = ", ".join(counts) or "none"
    if names:
        _core.CudaLibraries(_core.Frontend(make_error))


def _examine_settings(found: Findings) -> None:
    in_force = dict(_core.GroupConfig("", [], 0, []).settings())
    for name in known_variables():
        text = os.environ.get(name, "")
        if text and name.startswith(("RINGLET_REPLACE_", "RINGLET_EXIT_")):
            _core.parse_bool(name, text)
        elif text and name == "RINGLET_STORE_MAX_BYTES":
            _core.parse_size(name, text)
        elif text and name in ("RINGLET_SECRET", "RINGLET_STORE_TOKEN"):
            text = "set, and not shown"
        found.facts[name] = in_force.get(name.removeprefix("RINGLET_").lower(), text or "not set")
