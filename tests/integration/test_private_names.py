"""Each private name of torch's that ringlet rests on. A failure here means that torch changed."""

import copy
import inspect
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import distributed_c10d as c10d
from torch.utils._python_dispatch import TorchDispatchMode

from harness import run_processes
from reference import premul_sum
from ringlet import _autoload
from ringlet._torch import compat, gate, operations, registry
from ringlet._torch.backend import Backend
from ringlet._torch.construction import current_construction
from ringlet._torch.group import Group
from ringlet._torch.work import Work
from versions import HAS_DISPATCHER, needs_dispatcher, needs_replacement


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def start(backend="ringlet"):
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    return dist.group.WORLD


def in_a_process(test):
    def forked():
        run_processes(1, lambda rank: test())

    return forked


def test_a_reduce_op_hashes_to_the_value_of_its_kind():
    for name, kind in dist.ReduceOp.RedOpType.__members__.items():
        if name != "UNUSED":
            op = premul_sum(2.0) if name == "PREMUL_SUM" else dist.ReduceOp(kind)
            assert hash(op) == kind.value


def test_the_mark_of_a_python_backend():
    assert compat.HAS_PYTHON_BACKEND == HAS_DISPATCHER


def test_every_operation_that_torch_calls_on_a_group_is_overridden():
    source = inspect.getsource(c10d)
    called = {name for name in dir(dist.ProcessGroup) if f"work = group.{name}(" in source}
    assert len(called) > 12
    assert called <= vars(Group).keys()
    assert set(compat.OLDER_SPELLINGS.values()) <= operations.OPERATIONS.keys()


@pytest.mark.parametrize(
    ("base", "ours", "name"),
    [
        (dist.ProcessGroup, Group, "_get_backend"),
        (dist.ProcessGroup, Group, "_start_coalescing"),
        (dist.ProcessGroup, Group, "_end_coalescing"),
        (dist.Work, Work, "_source_rank"),
    ],
)
def test_a_private_method_that_is_overridden(base, ours, name):
    assert hasattr(base, name)
    assert name in vars(ours)


def test_no_capability_is_inherited_for_it_would_recurse():
    native = torch._C._distributed_c10d.Backend
    properties = [name for name, value in vars(native).items() if isinstance(value, property)]
    assert {name for name in properties if "supports_" in name} <= vars(Backend).keys()


def test_profiler_enabled():
    def main(rank):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
            inside = gate.is_open((), 0)
        return inside, gate.is_open((), 0)

    assert run_processes(1, main) == [(False, True)]


def test_dispatch_modes():
    with TorchDispatchMode():
        assert not gate.is_open((), 0)
    assert gate.is_open((), 0)


def test_premul_factor():
    assert compat.premul_factor(copy.copy(premul_sum(0.25))) == 0.25
    assert compat.premul_factor(premul_sum(torch.tensor([2.0]))).tolist() == [2]


@in_a_process
def test_hide_from_compiler():
    def hidden(tensor):
        return tensor + torch.compiler.is_compiling()

    compat.hide_from_compiler(hidden)
    assert torch._dynamo.optimize("eager")(hidden)(torch.zeros(1)).item() == 0


@in_a_process
def test_unwrap():
    pending = functional.all_reduce(torch.ones(1), "sum", start())
    plain = compat.unwrap(pending)
    assert (type(plain), plain.item()) == (torch.Tensor, 1)
    with pytest.raises(TypeError, match="FakeTensor"):
        compat.unwrap(torch._subclasses.FakeTensorMode().from_tensor(plain))


def test_complex_behind():
    sparse = torch.ones(2, dtype=torch.complex64).to_sparse()
    if HAS_DISPATCHER:
        assert compat.complex_behind(torch.view_as_real(sparse)) is sparse
    assert compat.complex_behind(sparse) is sparse


def test_store_host():
    class Remote(dist.Store):
        host = "127.0.0.1"

    remote = Remote()
    assert compat.store_host(dist.PrefixStore("a", dist.PrefixStore("b", remote))) == "127.0.0.1"
    assert compat.store_host(dist.HashStore()) is None
    assert hasattr(dist.TCPStore, "host")


@in_a_process
def test_the_frame_that_constructs_a_group():
    seen = []

    def spy(request, options):
        seen.append(current_construction())
        return registry.make_backend("gloo", request, request.store, None)

    dist.Backend.register_backend("spy", spy, extended_api=True, devices=["cuda"])
    start("cpu:gloo,cuda:spy")
    [construction] = seen
    assert (construction.backends, construction.device) == ({"cpu": "gloo", "cuda": "spy"}, None)
    assert isinstance(registry.backends_of(construction.group)["cpu"], dist.ProcessGroupGloo)
    assert isinstance(construction.store, dist.PrefixStore)
    assert current_construction() is None


@in_a_process
def test_creators_and_types_of_backends():
    start()
    assert registry.creator_of("ringlet") is _autoload.create_group
    assert registry.backend_type("gloo") == dist.ProcessGroup.BackendType.GLOO
    assert registry.backend_type("ringlet") == dist.ProcessGroup.BackendType.CUSTOM


@needs_replacement
@in_a_process
def test_replace_creator():
    registry.replace_creator("gloo", _autoload.create_group)
    assert isinstance(start("gloo"), Group)


@in_a_process
def test_assembling_and_naming_a_group():
    store = dist.HashStore()
    group, gloo = dist.ProcessGroup(store, 0, 1), dist.ProcessGroupGloo(store, 0, 1)
    registry.add_backend(group, "cpu", registry.backend_type("gloo"), gloo)
    registry.name_group(group, "name", "description")
    assert registry.backends_of(group) == {"cpu": gloo}
    assert (group.name(), group.group_name, group.group_desc) == ("gloo", "name", "description")


@needs_dispatcher
def test_intercept_shrunk_groups(world):
    def main(rank):
        if rank == 0:
            shrunk = dist.shrink_group([1])
            assert (type(shrunk), shrunk.name()) == (Group, "ringlet")
            assert list(c10d._world.pg_backend_config) == [shrunk]
            assert c10d._resolve_process_group(shrunk.group_name) is shrunk

    world.run(2, main)


def test_options_class():
    for operation in operations.OPERATIONS.values():
        assert not operation.options or operation.options().asyncOp


def test_backend_options():
    minute = timedelta(minutes=1)
    assert compat.BackendOptions("ringlet", minute)._timeout == minute


@in_a_process
def test_register_group_fills_every_table_that_torch_does():
    world = start()
    theirs = dist.new_group()
    ours = Group(dist.HashStore(), theirs._adapter)
    registry.register_group(ours, world, "ours", [0])
    tables = [getattr(c10d._world, name) for name in dir(c10d._World) if name.startswith("pg_")]
    tables = [t for t in tables if t is not getattr(c10d._world, "pg_flight_recorder_hooks", None)]
    missing = [t for t in tables if isinstance(t, dict) and theirs in t and ours not in t]
    assert missing == []
    assert c10d._resolve_process_group("ours") is ours
    dist.destroy_process_group(ours)
