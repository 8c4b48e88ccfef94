"""The modules and optimizers in a `state`, and what they have beyond their `state_dict`."""

import itertools
from collections.abc import Iterator
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

import torch

from ringlet._torch import compat

_T = TypeVar("_T")
Flags: TypeAlias = dict[tuple[str, str], bool]

_KINDS = (torch.nn.Module, torch.optim.Optimizer, torch.amp.GradScaler)
_DEEPEST = 4
_LONGEST = 256
"""A longer container holds data."""


class Parts:
    """Those of an entry, which may wrap them as the `AppState` of torch's checkpoints does."""

    def __init__(self, name: str, entry: object) -> None:
        self._entry, self._found = entry, dict(_search(name, entry, _DEEPEST))

    def of_kind(self, kind: type[_T]) -> list[_T]:
        return [part for part in self._found.values() if isinstance(part, kind)]

    def module_tensors(self) -> Iterator[torch.Tensor]:
        for module in self.of_kind(torch.nn.Module):
            yield from itertools.chain(module.parameters(), module.buffers())

    def flags(self) -> Flags:
        """What a step may switch on a module, and a fault leave switched."""
        return {(path, flag): getattr(owner, flag) for path, owner, flag in self._flag_owners()}

    def set_flags(self, flags: Flags) -> None:
        for path, owner, flag in self._flag_owners():
            setattr(owner, flag, flags.get((path, flag), getattr(owner, flag)))

    def _flag_owners(self) -> Iterator[tuple[str, object, str]]:
        for prefix, part in self._found.items():
            if isinstance(part, torch.nn.Module):
                for path, module in part.named_modules(prefix=prefix):
                    yield path, module, "training"
                for path, parameter in part.named_parameters(prefix):
                    yield path, parameter, "requires_grad"

    def drop_gradients(self) -> None:
        """A backward pass that failed leaves anything in them, and the next would add to that."""
        if isinstance(self._entry, torch.Tensor):
            self._entry.grad = None
        for part in self._found.values():
            if isinstance(part, torch.amp.GradScaler):
                compat.forget_unscaling(part)
            else:
                part.zero_grad(set_to_none=True)


def _search(path: str, value: object, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, _KINDS):
        yield path, value
    elif depth and not isinstance(value, type | ModuleType):
        inner = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", {})
        if len(inner) <= _LONGEST:
            for key, item in list(inner.items() if hasattr(inner, "items") else enumerate(inner)):
                yield from _search(f"{path}.{key}", item, depth - 1)
