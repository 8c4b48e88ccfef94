"""The ways by which a call can reach the engine. Each is a context that a rank runs in."""

import contextlib
import threading

import torch
import torch._dynamo.repro.after_dynamo  # or each rank on the compiled route loads 400 modules
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ringlet._torch import dispatch, gate
from ringlet._torch.group import Group
from ringlet._torch.operations import OPERATIONS

_lock = threading.Lock()
_patched = set()


def _first_time(route):
    """Ranks that are threads share one process, which is forked for them and patched once."""
    with _lock:
        return route not in _patched and not _patched.add(route)


def _wrap_methods(wrap):
    for name in (OPERATIONS.keys() | {"barrier"}) & vars(Group).keys():
        setattr(Group, name, wrap(vars(Group)[name]))


@contextlib.contextmanager
def direct():
    yield


@contextlib.contextmanager
def dispatcher():
    gate.is_open = lambda args, count: False
    yield


@contextlib.contextmanager
def asynchronous():
    """`torch.distributed` waits for any Work that a blocking call gives it."""

    def wrap(method):
        def start(group, *args, **kwargs):
            for argument in (*args, *kwargs.values()):
                if hasattr(argument, "asyncOp"):
                    argument.asyncOp = True
            work = method(group, *args, **kwargs)
            assert work is not None
            return work

        return start

    if _first_time("asynchronous"):
        _wrap_methods(wrap)
    yield


class Watching(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.append(function._schema.name)
        return function(*args, **kwargs or {})


@contextlib.contextmanager
def mode():
    """Around each call alone, since a mode makes every operator of a test slow."""

    def wrap(method):
        def watched(*args, **kwargs):
            if dispatch.is_under_way():
                return method(*args, **kwargs)
            with Watching() as watching:
                work = method(*args, **kwargs)
            was_seen = any(name.startswith("c10d::") for name in watching.seen)
            tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
            assert was_seen or not (gate.can_dispatch("", tensors) or "opts" in kwargs)
            return work

        return watched

    if _first_time("mode"):
        _wrap_methods(wrap)
    yield


@contextlib.contextmanager
def profiler():
    # A process can have one profiler at a time.
    if not _first_time("profiler"):
        yield
        return
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        assert not gate.is_open((), 0)
        yield


@contextlib.contextmanager
def compiled():
    """Each call is made while dynamo looks at every frame, as between the graphs of a compiled
    model. Calls that are traced into a graph are in `conformance/test_traced.py`."""

    def refuse(graph, inputs):
        raise AssertionError(f"dynamo traced into ringlet:\n{graph}")

    def wrap(method):
        under_dynamo = torch._dynamo.optimize(refuse)(method)
        return lambda *args, **kwargs: under_dynamo(*args, **kwargs)

    if _first_time("compiled"):
        _wrap_methods(wrap)
    yield


ROUTES = {
    route.__name__: route for route in (direct, dispatcher, asynchronous, mode, profiler, compiled)
}
