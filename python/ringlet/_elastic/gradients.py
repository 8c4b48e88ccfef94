"""Whether gradients await an update. They are in no copy, and no newcomer would get them."""

import weakref
from collections.abc import Iterable, Iterator

import torch

from ringlet._elastic.state import State
from ringlet._options import warn_once

_LONGEST_ACCUMULATION = 500
"""Gradients that wait for more steps were probably just left there."""


class Gradients:
    """For one view. It hears of every optimizer's update."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._optimizers: list[tuple[str, torch.optim.Optimizer]] = []
        self._modules: list[tuple[str, torch.nn.Module]] = []
        self._applied: dict[int, weakref.ref[torch.Tensor]] = {}
        """By their parameters' ids, the gradients that were applied in this step."""
        self._held: set[int] = set()
        """The ids of the parameters that are known to be in the state."""
        self._accumulated_steps = 0

    def begin(self) -> None:
        for name, parts in self._state.parts().items():
            self._optimizers += ((name, it) for it in parts.of_kind(torch.optim.Optimizer))
            self._modules += ((name, it) for it in parts.of_kind(torch.nn.Module))
        self._applied.clear()

    def note_update(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        for parameter in _parameters_of(optimizer):
            if (gradient := parameter.grad) is not None:
                self._applied[id(parameter)] = weakref.ref(gradient)

    def end_step(self) -> bool:
        """Whether any are left."""
        if not self._applied.keys() <= self._held:
            self._check_updated()
        name = next(self._entries_that_wait(), None)
        self._applied.clear()
        self._accumulated_steps = 0 if name is None else self._accumulated_steps + 1
        if self._accumulated_steps == _LONGEST_ACCUMULATION:
            warn_once(
                f"run_elastic: for {_LONGEST_ACCUMULATION} steps no copy could be made and nobody "
                f"let in, since `state[{name!r}]` has gradients that await an update. Apply them "
                "or call `zero_grad()` before the step ends"
            )
        return name is not None

    def _entries_that_wait(self) -> Iterator[str]:
        yield from (name for name, it in self._optimizers if self._any_waits(_parameters_of(it)))
        # An optimizer of master weights is given their gradients only when it is about to update.
        if self._optimizers and not self._applied:
            yield from (name for name, it in self._modules if self._any_waits(it.parameters()))

    def _any_waits(self, parameters: Iterable[torch.Tensor]) -> bool:
        for parameter in parameters:
            gradient, applied = parameter.grad, self._applied.get(id(parameter))
            if gradient is not None and not (applied and applied() is gradient) and gradient.any():
                return True
        return False

    def _check_updated(self) -> None:
        holds = self._state.holder()
        for name, optimizer in self._optimizers:
            if not all(holds(it) for it in _parameters_of(optimizer) if id(it) in self._applied):
                raise ValueError(
                    f"run_elastic: `state[{name!r}]` updates a parameter that is not in `state`, "
                    "and so would not outlive a fault; add its module, or the tensor itself"
                )
        self._held |= self._applied.keys()


def _parameters_of(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])
