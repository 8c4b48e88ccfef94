"""`@pytest.mark.ranks`. pytest loads this in every run, so torch waits until a test needs it."""

# The annotations name classes that an older pytest does not export.
from __future__ import annotations

import inspect
from collections.abc import Generator
from typing import Any

import pytest

import ringlet

_USAGE = "ranks(*sizes, timeout=300): run the test on every rank of a world of threads, per size"


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", _USAGE)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    mark = metafunc.definition.get_closest_marker("ranks")
    if mark is None:
        return
    sizes_are_valid = mark.args and all(isinstance(size, int) and size > 0 for size in mark.args)
    if not sizes_are_valid or mark.kwargs.keys() - {"timeout"}:
        _refuse(f"{metafunc.definition.name}: write `ranks(4)` or `ranks(2, 4, timeout=60)`")
    # As parameters these need no fixtures, which would be there for unmarked tests too.
    names = ["rank", "world_size"]
    metafunc.fixturenames.extend(name for name in names if name not in metafunc.fixturenames)
    ids = [f"ranks={size}" for size in mark.args]
    metafunc.parametrize(names, [(None, size) for size in mark.args], ids=ids)


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("ranks") is None:
        return
    if not hasattr(item, "callspec") or inspect.iscoroutinefunction(getattr(item, "obj", None)):
        _refuse("`ranks` cannot run a coroutine or a unittest method; call ringlet.run_threads")


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef: pytest.FixtureDef[Any], request: Any) -> None:
    if "rank" in fixturedef.argnames and request.node.get_closest_marker("ranks"):
        _refuse(f"fixture {fixturedef.argname!r} is made once for all ranks, so it has no `rank`")


@pytest.hookimpl(hookwrapper=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> Generator[None, object, None]:
    mark = pyfuncitem.get_closest_marker("ranks")
    if mark is None:
        yield
        return
    test = pyfuncitem.obj
    size: Any = pyfuncitem.callspec.params["world_size"]

    def on_every_rank(**arguments: object) -> None:
        def on_one(rank: int) -> None:
            test(**arguments | {"rank": rank} if "rank" in arguments else arguments)

        ringlet.run_threads(size, on_one, **mark.kwargs)

    pyfuncitem.obj = on_every_rank
    yield
    pyfuncitem.obj = test


def _refuse(message: str) -> None:
    pytest.fail(message, pytrace=False)
