"""What torch runs at the end of `import torch`. It must cost next to nothing, so it only leaves
stand-ins that import the real thing when they are called."""

import contextlib
import os
from typing import Any


def on_torch_import() -> None:
    import torch.distributed as dist

    if not dist.is_available():
        return
    with contextlib.suppress(RuntimeError):  # it is registered already
        dist.register_rendezvous_handler("ringlet", _meet_through_store)  # type: ignore[no-untyped-call]
    # Since 2.14 torch looks a backend up whenever it makes a group, and finds our entry point.
    backend: Any = dist.Backend
    if look_up := getattr(backend, "_ensure_backend_registered", None):

        def ensure_registered(name: str) -> None:
            if name.lower() == "gloo":
                _apply_variables()
            look_up(name)

        backend._ensure_backend_registered = staticmethod(ensure_registered)
        if "RINGLET_REPLACE_GLOO" in os.environ:  # a ProcessGroupGloo may precede any look-up
            from ringlet._torch import replace

            with contextlib.suppress(ValueError):  # `import torch` must not fail
                replace.install()
    else:
        register()
        with contextlib.suppress(ValueError):  # `import torch` must not fail
            _apply_variables()


def register() -> None:
    """Tell torch of the backend. Its entry point for backends leads here too."""
    from torch.distributed import Backend

    Backend.register_backend("ringlet", create_group, extended_api=True, devices=["cpu", "cuda"])


def _apply_variables() -> None:
    if not any(name.upper().startswith("RINGLET_") for name in os.environ):
        return
    from ringlet import _options

    _options.warn_of_unknown_variables()
    if _options.replaces_gloo():
        from ringlet._torch import compat, replace

        compat.replace_creator("gloo", create_group)
        replace.install()


def create_group(request: Any, options: object) -> Any:
    from ringlet._torch import registration

    return registration.create_group(request, options)


def _meet_through_store(url: str, **kwargs: Any) -> Any:
    from ringlet._store import rendezvous

    return rendezvous.handler(url, **kwargs)
