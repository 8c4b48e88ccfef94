"""What torch runs at the end of `import torch`. It must cost next to nothing, so it only leaves
stand-ins that import the real thing when they are called."""

import contextlib
import os
from typing import Any


def on_torch_import() -> None:
    import torch
    import torch.distributed as dist

    if not dist.is_available():
        return
    with contextlib.suppress(RuntimeError):  # it is registered already
        dist.register_rendezvous_handler("ringlet", _meet_through_store)  # type: ignore[no-untyped-call]
    # Since 2.14 torch finds a backend by its entry point.
    if torch.__version__ < "2.14":
        register()
    if os.environ.get("RINGLET_REPLACE_GLOO"):
        from ringlet import _core

        if _core.parse_bool("RINGLET_REPLACE_GLOO", os.environ["RINGLET_REPLACE_GLOO"]):
            _replace_gloo()


def register() -> None:
    """Tell torch of the backend. Its entry point for backends leads here too."""
    from torch.distributed import Backend

    Backend.register_backend("ringlet", create_group, extended_api=True, devices=["cpu", "cuda"])


def _replace_gloo() -> None:
    from ringlet._torch import compat

    if compat.HAS_PYTHON_BACKEND:
        compat.replace_creator("gloo", create_group)
    else:
        from ringlet._options import logger

        logger.warning("RINGLET_REPLACE_GLOO needs torch 2.14 or newer; Gloo stays in use")


def create_group(request: Any, options: object) -> Any:
    from ringlet._torch import registration

    return registration.create_group(request, options)


def _meet_through_store(url: str, **kwargs: Any) -> Any:
    import importlib

    return importlib.import_module("ringlet._store.rendezvous").handler(url, **kwargs)
