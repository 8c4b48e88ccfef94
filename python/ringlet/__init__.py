"""A torch.distributed backend that is fast, never silently wrong, and never hangs.

Importing this package imports nothing heavy: each name loads its module at first use.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ringlet._arrays.communicator import Communicator as Communicator
    from ringlet._arrays.connect import connect as connect
    from ringlet._core import Work as Work
    from ringlet._core import __version__ as __version__
    from ringlet._elastic.run import run_elastic as run_elastic
    from ringlet._elastic.steps import ElasticRun as ElasticRun
    from ringlet._errors import AbortedError as AbortedError
    from ringlet._errors import Error as Error
    from ringlet._errors import MismatchError as MismatchError
    from ringlet._errors import PeerLostError as PeerLostError
    from ringlet._errors import PeerTimeoutError as PeerTimeoutError
    from ringlet._options import Options as Options
    from ringlet._recovery import shrink as shrink
    from ringlet._shared import empty as empty
    from ringlet._status import Status as Status
    from ringlet._status import status as status
    from ringlet._store.torch_store import Store as Store
    from ringlet._threads.world import run_threads as run_threads
    from ringlet._torch.registration import process_group as process_group

_MODULES = {
    "AbortedError": "ringlet._errors",
    "Communicator": "ringlet._arrays.communicator",
    "ElasticRun": "ringlet._elastic.steps",
    "Error": "ringlet._errors",
    "MismatchError": "ringlet._errors",
    "Options": "ringlet._options",
    "PeerLostError": "ringlet._errors",
    "PeerTimeoutError": "ringlet._errors",
    "Status": "ringlet._status",
    "Store": "ringlet._store.torch_store",
    "Work": "ringlet._core",
    "__version__": "ringlet._core",
    "connect": "ringlet._arrays.connect",
    "empty": "ringlet._shared",
    "process_group": "ringlet._torch.registration",
    "run_elastic": "ringlet._elastic.run",
    "run_threads": "ringlet._threads.world",
    "shrink": "ringlet._recovery",
    "status": "ringlet._status",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "torchft":
            return importlib.import_module("ringlet.torchft")
        if name not in _MODULES:
            raise AttributeError(f"module 'ringlet' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(_MODULES[name]), name)
        return value

    def __dir__() -> list[str]:
        return sorted(_MODULES)
