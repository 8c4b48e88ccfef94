"""What torch runs at the end of `import torch`. It must cost next to nothing, so it only leaves
stand-ins that import the real thing when they are called."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterable
from typing import Any

REPLACEABLE = {"gloo": "Gloo", "nccl": "NCCL"}
"""The backends that a `RINGLET_REPLACE_*` variable hands to ringlet, and their names in prose."""


def on_torch_import() -> None:
    import torch.distributed as dist

    if not dist.is_available():
        return
    with contextlib.suppress(RuntimeError):  # it is registered already
        dist.register_rendezvous_handler("ringlet", _meet_through_store)  # type: ignore[no-untyped-call]
    handlers = getattr(sys.modules.get("torch.distributed.rendezvous"), "_rendezvous_handlers", {})
    if "env" in handlers:
        handlers["env"] = functools.partial(_meet_by_environment, handlers["env"])
    # Since 2.14 torch looks a backend up whenever it makes a group, and finds our entry point.
    backend: Any = dist.Backend
    if look_up := getattr(backend, "_ensure_backend_registered", None):

        def ensure_registered(name: str) -> None:
            if name.lower() in REPLACEABLE:
                _apply_variables([name.lower()])
            look_up(name)

        backend._ensure_backend_registered = staticmethod(ensure_registered)
        if "RINGLET_REPLACE_GLOO" in os.environ:  # a ProcessGroupGloo may precede any look-up
            from ringlet import _options
            from ringlet._torch import replace

            with contextlib.suppress(ValueError):  # `import torch` must not fail
                if _options.replaces("gloo"):
                    replace.intercept_gloo()
    else:
        register()
        with contextlib.suppress(ValueError):  # `import torch` must not fail
            _apply_variables(REPLACEABLE)


def register() -> None:
    """Tell torch of the backend. Its entry point for backends leads here too."""
    from torch.distributed import Backend

    Backend.register_backend("ringlet", create_group, extended_api=True, devices=["cpu", "cuda"])


def _apply_variables(backends: Iterable[str]) -> None:
    if not any(name.upper().startswith("RINGLET_") for name in os.environ):
        return
    from ringlet import _options

    _options.warn_of_unknown_variables()
    for backend in filter(_options.replaces, backends):
        from ringlet._torch import replace

        replace.install(backend)


def create_group(request: Any, options: object) -> Any:
    from ringlet._torch import registration

    return registration.create_group(request, options)


def _meet_through_store(url: str, **kwargs: Any) -> Any:
    from ringlet._store import rendezvous

    return rendezvous.handler(url, **kwargs)


def _meet_by_environment(torchs_handler: Any, url: str, **kwargs: Any) -> Any:
    # torch does not tell a rendezvous which backend it is for, and others must see no change.
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "init_process_group":
        frame = frame.f_back
    if frame is not None and "ringlet" in str(frame.f_locals.get("backend")).lower():
        from ringlet._store import launched

        if ours := launched.url_in_place_of(url):
            return _meet_through_store(ours, **kwargs)
    return torchs_handler(url, **kwargs)
