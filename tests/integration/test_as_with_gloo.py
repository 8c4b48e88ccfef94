"""torch's observers see what they see with Gloo, which is the oracle wherever it has an answer."""

import time
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel as DDP

import ringlet
from harness import World
from reference import all_gather_single, reduce_scatter_single
from routes import Watching
from training import assert_same_weights, make_model, train
from versions import HAS_DISPATCHER, needs_dispatcher

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

GLOO = World(backend="gloo", env={"GLOO_SOCKET_IFNAME": "lo"})
CPU = torch.device("cpu")
native = torch._C._distributed_c10d


@pytest.fixture(params=["direct", pytest.param("dispatcher", marks=needs_dispatcher)])
def world(request):
    return World(route=request.param)


def as_with_gloo(world, main):
    ours = world.run(2, main)
    assert ours == GLOO.run(2, main)
    return ours


def ones(count=1):
    return torch.ones(count)


def calls(rank):
    """For 2 ranks: a name, the tensor that is written, and a function of `async_op`."""

    def case(name, written, function, *args):
        return name, written, lambda async_op: function(*args, async_op=async_op)

    yield case("all_reduce", t := ones(), dist.all_reduce, t)
    yield case("reduce", t := ones(), dist.reduce, t, 0)
    yield case("broadcast", t := ones(), dist.broadcast, t, 1)
    yield case("all_gather", t := ones(), dist.all_gather, [ones(), t], ones())
    yield case("all_gather_single", t := ones(2), all_gather_single, t, ones())
    yield case("gather", t := ones(), dist.gather, ones(), None if rank else [ones(), t], 0)
    yield case("scatter", t := ones(), dist.scatter, t, [ones(), ones()] if rank else None, 1)
    yield case("reduce_scatter", t := ones(), dist.reduce_scatter, t, [ones(), ones()])
    yield case("reduce_scatter_single", t := ones(), reduce_scatter_single, t, ones(2))
    yield case("all_to_all_single", t := ones(2), dist.all_to_all_single, t, ones(2))
    yield case("all_reduce_coalesced", t := ones(), dist.all_reduce_coalesced, [t, ones()])
    parts = [[t := ones()], [ones()]]
    yield case("all_gather_coalesced", t, dist.all_gather_coalesced, parts, [ones()])
    if HAS_DISPATCHER:
        yield case("all_to_all", t := ones(), dist.all_to_all, [ones(), t], [ones(), ones()])


@pytest.mark.parametrize("async_op", [False, True])
def test_versions_change_where_they_do_with_gloo(world, async_op):
    def main(rank):
        changed = set()
        for name, written, call in calls(rank):
            before = written._version
            if work := call(async_op):
                work.wait()
            changed |= {name} if written._version != before else set()
        return changed

    assert "all_gather_single" in as_with_gloo(world, main)[0]


def test_autograd_notices_an_overwritten_buffer(world):
    def main(rank):
        query, keys, loss = ones(2).requires_grad_(), torch.empty(2), 0
        for value in (1.0, 10.0):
            all_gather_single(keys, torch.tensor([value]))
            loss += query @ keys
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    world.run(2, main)


@needs_dispatcher
def test_autograd_warns_that_a_call_has_no_gradient(world):
    def main(rank):
        doubled = ones().requires_grad_() * 2
        dist.all_reduce(doubled)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            doubled.backward()
        return [("c10d::allreduce_" in str(each.message)) for each in caught]

    assert as_with_gloo(world, main) == [[True]] * 2


def test_wait_tensor_waits_for_every_eager_call(world):
    def main(rank):
        with functional.allow_inflight_collective_as_graph_input_ctx():
            time.sleep(0.5 * rank)
            dist.all_reduce(total := ones() + rank, async_op=True)
            results = [torch.ops._c10d_functional.wait_tensor(total).tolist()]
            time.sleep(0.2 * rank)
            all_gather_single(both := torch.zeros(2), ones() + rank, async_op=True)
            results.append(torch.ops._c10d_functional.wait_tensor(both).tolist())
            dist.all_reduce(total)
            results.append(torch.ops._c10d_functional.wait_tensor(total).tolist())
        return results

    assert as_with_gloo(world, main) == [[[3], [1, 2], [6]]] * 2


@needs_dispatcher
def test_a_call_that_was_waited_for_leaves_torchs_registry(world):
    def main(rank):
        with functional.allow_inflight_collective_as_graph_input_ctx():
            work = dist.all_reduce(tensor := ones(), async_op=True)
            sizes = [native._get_work_registry_size()]
            work.wait()
            dist.all_reduce(tensor)
            return [*sizes, native._get_work_registry_size()]

    assert as_with_gloo(world, main) == [[1, 0]] * 2


@needs_dispatcher
def test_a_dispatch_mode_sees_every_call(world):
    def main(rank):
        with Watching() as mode:
            for _, _, call in calls(rank):
                call(False)
            dist.send(ones(), 0) if rank else dist.recv(ones(), 1)
            dist.barrier()
        return [name for name in mode.seen if name.startswith("c10d::")]

    assert as_with_gloo(world, main)[0][-1] == "c10d::barrier"


def test_a_function_mode_sees_every_call(world):
    class Mode(torch.overrides.TorchFunctionMode):
        seen = ()

        def __torch_function__(self, function, types, args=(), kwargs=None):
            is_collective = getattr(function, "__module__", "") == dist.barrier.__module__
            self.seen += (function.__name__,) * is_collective
            return function(*args, **kwargs or {})

    def main(rank):
        steps = list(calls(rank))
        with Mode() as mode:
            for _, _, call in steps:
                call(False)
        return mode.seen

    assert "all_reduce" in as_with_gloo(world, main)[0]


@needs_dispatcher
def test_a_trace_and_a_transform_see_the_call(world):
    def summed(tensor):
        tensor = tensor * 2
        dist.group.WORLD.allreduce([tensor]).wait()
        return tensor

    def outcome(function):
        try:
            return function().tolist()
        except RuntimeError:
            return "refused"

    def main(rank):
        batched = outcome(lambda: torch.vmap(summed)(torch.ones(3, 2)))
        trace = getattr(torch.jit, "trace", None)  # gone in 2.16
        return batched, trace and outcome(lambda: trace(summed, ones(), check_trace=False)(ones()))

    as_with_gloo(world, main)


def test_the_built_in_hook_that_compresses(world):
    def main(rank):
        built_in, in_python = DDP(make_model()), DDP(make_model())
        built_in._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
        in_python.register_comm_hook(None, fp16_compress_hook)
        train(built_in, rank, 2)
        assert ringlet.status().recent[-1].dtype == "float16"
        assert_same_weights(built_in, train(in_python, rank, 2), atol=0, rtol=0)
        assert_same_weights(built_in, train(make_model()), atol=5e-4, rtol=0)

    world.run(2, main)


@needs_dispatcher
def test_sequence_numbers_and_timing(world):
    def main(rank):
        group = dist.group.WORLD
        numbers = [group._get_sequence_number_for_group()]
        dist.all_reduce(ones())
        dist.broadcast(ones(), 0, async_op=True).wait()
        numbers.append(group._get_sequence_number_for_group())
        dist.send(ones(), 0) if rank else dist.recv(ones(), 1)
        numbers.append(group._get_backend(CPU)._get_sequence_number_for_group())
        return numbers, group._enable_collectives_timing()

    assert as_with_gloo(world, main) == [([0, 2, 3], None)] * 2


def test_the_future_of_a_result(world):
    def main(rank):
        time.sleep(0.1 * rank)
        return dist.all_reduce(ones(), async_op=True).get_future_result().wait()

    assert world.run(2, main) == [native.WorkResult.SUCCESS.value] * 2


@pytest.mark.parametrize("fault", ["TIMEOUT", "COMM_ERROR"])
def test_a_broken_group_tells_its_error(world, fault):
    def main(rank):
        group = dist.new_group(timeout=timedelta(seconds=1 if fault == "TIMEOUT" else 60))
        backend = group._get_backend(CPU)
        assert backend.get_error() == native.ErrorType.SUCCESS
        dist.barrier()
        if rank == 0 or fault == "COMM_ERROR":
            work = dist.all_reduce(ones(1 + rank), group=group, async_op=True)
            assert work.get_future_result().wait() == getattr(native.WorkResult, fault).value
            assert backend.get_error() == getattr(native.ErrorType, fault)
        dist.barrier()

    world.run(2, main)


def test_a_tensor_that_is_listed_twice_is_reduced_once(world):
    def main(rank):
        dist.all_reduce_coalesced([tensor := ones(3), tensor])
        return tensor.tolist()

    assert as_with_gloo(world, main) == [[2, 2, 2]] * 2


def test_the_result_of_a_batch_is_its_outputs(world):
    def main(rank):
        group, total, inbox = dist.group.WORLD, ones(), torch.zeros(2)
        group._start_coalescing(CPU)
        group.allreduce([total])
        group._allgather_base(inbox, ones() + rank)
        work = group._end_coalescing(CPU)
        for outputs in (work.result(), work.get_future().wait()):
            assert [id(each) for each in outputs] == [id(total), id(inbox)]
        return total.tolist(), inbox.tolist()

    assert world.run(2, main) == [([2], [1, 2])] * 2
