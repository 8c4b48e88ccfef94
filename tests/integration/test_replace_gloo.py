"""RINGLET_REPLACE_GLOO, and what `import torch` costs without it."""

import gc
import os
import subprocess
import sys
import textwrap
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

import ringlet
from harness import World, logged_warnings, run_processes
from ringlet import _autoload
from training import assert_same_weights, make_model, train
from versions import HAS_DISPATCHER, needs_replacement, needs_torch

CPU, GLOO = torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO
MINUTE = timedelta(seconds=60)
needs_constructor = needs_torch("2.16", "a ProcessGroupGloo that is constructed stays Gloo")


def run_script(script, **variables):
    env = {name: value for name, value in os.environ.items() if not name.startswith("RINGLET_")}
    env |= {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo", **variables}
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done


def test_every_group_that_asks_for_gloo_gets_ringlet_and_rank_0_says_so_once():
    script = """
        import ringlet._torch.private  # imports torch, which imports it
        import torch, torch.distributed as dist
        from harness import World

        before_any_group = dist.ProcessGroupGloo(dist.HashStore(), 0, 1).name()
        assert before_any_group == ("ringlet" if torch.__version__ >= "2.16" else "gloo")

        def main(rank):
            backends = ("gloo", "cpu:gloo", "cpu:gloo,cuda:ringlet", None)
            groups = [dist.group.WORLD, *(dist.new_group(backend=name) for name in backends)]
            last = dist.new_group([1], backend="gloo")
            for group in groups:
                tensor = torch.ones(1, dtype=torch.uint16)  # which Gloo refuses
                dist.all_reduce(tensor, group=group)
                assert tensor.item() == 2
            assert dist.get_backend() == "gloo"
            dist.monitored_barrier()

        World(backend="gloo").run(2, main)
    """
    errors = run_script(script, RINGLET_REPLACE_GLOO="1").stderr
    assert errors.count("RINGLET_REPLACE_GLOO is set: groups that ask for Gloo") == 1


def test_without_it_torch_loads_two_small_modules_and_gloo_is_gloo():
    script = """
        import sys
        import torch, torch.distributed as dist

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        backend = dist.group.WORLD._get_backend(torch.device("cpu"))
        assert isinstance(backend, dist.ProcessGroupGloo)
        assert dist.Backend.default_device_backend_map["cpu"] == "gloo"
        assert dist.Backend.default_device_backend_map["cuda"] == "nccl"
        print(*sorted(name for name in sys.modules if name.startswith("ringlet")))
        dist.destroy_process_group()
    """
    assert run_script(script).stdout.split() == ["ringlet", "ringlet._autoload"]


@pytest.mark.parametrize(("text", "replaces"), [("1", True), ("true", True), ("0", False)])
def test_the_value_is_a_boolean_and_may_be_set_after_the_import(text, replaces):
    def main(rank):
        os.environ.update(RINGLET_REPLACE_GLOO=text, GLOO_SOCKET_IFNAME="lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        return dist.group.WORLD.name()

    assert run_processes(1, main) == ["ringlet" if replaces and HAS_DISPATCHER else "gloo"]


@needs_replacement
def test_a_bad_value_and_a_misspelt_name_are_reported_when_a_group_is_made():
    script = """
        import os, pytest, torch.distributed as dist

        def init():
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

        with pytest.raises(ValueError, match='RINGLET_REPLACE_GLOO is "enabled", but must be'):
            init()
        os.environ["RINGLET_REPLACE_GLO"] = os.environ.pop("RINGLET_REPLACE_GLOO")
        init()
        dist.new_group()
        dist.destroy_process_group()
    """
    errors = run_script(script, RINGLET_REPLACE_GLOO="enabled").stderr
    assert errors.count("ignored; did you mean RINGLET_REPLACE_GLOO?") == 1


def switch_on():
    """As if the variable had been set when this rank imported torch."""
    os.environ.update(RINGLET_REPLACE_GLOO="1", GLOO_SOCKET_IFNAME="lo", RINGLET_SOCKET_IFNAME="lo")
    _autoload.on_torch_import()


def assert_on_ringlet(group):
    tensor = torch.ones(1, dtype=torch.uint16)  # which Gloo refuses
    work = group.allreduce([tensor])
    work.wait()
    assert work.is_completed()
    assert tensor.item() == group.size()


def test_a_groups_backend_takes_the_short_forms_as_gloos_does():
    def main(rank):
        backend = dist.group.WORLD._get_backend(CPU)
        backend.allreduce(most := torch.tensor(rank), op=dist.ReduceOp.MAX).wait()
        backend.broadcast(first := torch.tensor(rank + 5), 0).wait()
        backend.barrier().wait()
        return most.item(), first.item()

    assert World().run(2, main) == [(1, 5)] * 2


@needs_constructor
def test_a_constructed_backend_takes_the_calls_that_gloo_does(tmp_path):
    def main(rank):
        switch_on()
        store = dist.FileStore(str(tmp_path / "store"), -1)
        options = dist.ProcessGroupGloo._Options()
        options._timeout = MINUTE
        for args, kwargs in [((MINUTE,), {}), ((options,), {}), ((), {"options": options})]:
            backend = dist.ProcessGroupGloo(store, rank, 2, *args, **kwargs)
            assert backend.options._timeout == MINUTE
            assert_on_ringlet(backend)
        backend.allreduce(most := torch.tensor(rank), op=dist.ReduceOp.MAX).wait()
        backend.broadcast(first := torch.tensor(rank + 5), 0).wait()
        backend._allgather_base(both := torch.zeros(2), torch.tensor([rank + 1.0])).wait()
        backend.monitored_barrier(timeout=MINUTE)
        # As torch's RPC does.
        with pytest.warns(UserWarning, match="as a ProcessGroup"):
            dist.all_gather_object(names := [None, None], f"worker{rank}", backend)
        backend.barrier().wait()
        return most.item(), first.item(), both.tolist(), names

    assert run_processes(2, main) == [(1, 5, [1, 2], ["worker0", "worker1"])] * 2


@needs_constructor
@pytest.mark.parametrize("default_first", [True, False])
def test_a_group_that_is_put_together_by_hand_trains_on_ringlet(tmp_path, default_first):
    def main(rank):
        switch_on()
        store = dist.FileStore(str(tmp_path / "store"), -1)
        group = dist.ProcessGroup(store, rank, 2)
        if default_first:
            group._set_default_backend(GLOO)
        group._register_backend(CPU, GLOO, dist.ProcessGroupGloo(store, rank, 2, timeout=MINUTE))
        if not default_first:
            group._set_default_backend(GLOO)
        gc.collect()
        assert_on_ringlet(group)
        assert group.name() != "gloo"  # or DDP would cast the backend to Gloo's class
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        model = DDP(make_model(), process_group=group)
        assert_same_weights(train(model, rank, 2), train(make_model()))
        group.barrier().wait()
        group.shutdown()

    run_processes(2, main)


@needs_constructor
@pytest.mark.parametrize("backend", ["gloo", "cuda:ringlet"])
def test_a_constructed_backend_may_be_added_to_a_group_of_ringlets(backend):
    def main(rank):
        switch_on()
        group = dist.new_group(backend=backend)
        store = dist.PrefixStore("added", group.get_group_store())
        group._register_backend(CPU, GLOO, dist.ProcessGroupGloo(store, rank, 2))
        assert_on_ringlet(group)
        dist.barrier(group)

    World().run(2, main)


def test_a_subclass_stays_gloo_with_a_warning_and_gets_the_calls_of_a_group_it_is_added_to():
    class Custom(dist.ProcessGroupGloo):
        pass

    def main(rank):
        switch_on()
        group = dist.new_group(backend="gloo")
        with logged_warnings() as lines:
            added = Custom(dist.PrefixStore("added", group.get_group_store()), rank, 2)
        group._register_backend(CPU, GLOO, added)
        dist.all_reduce(total := torch.ones(1), group=group)
        dist.barrier(group)
        assert (total.item(), added._get_sequence_number_for_group()) == (2, 2)
        assert not ringlet.status(group).totals
        return lines

    for [line] in World().run(2, main):
        assert "stays Gloo" in line


@needs_constructor
def test_a_member_that_never_comes_is_blamed_on_the_variable_and_unsetting_it_gives_gloo():
    def main(rank):
        switch_on()
        with pytest.raises(ringlet.PeerTimeoutError, match="for every member or for none"):
            dist.ProcessGroupGloo(dist.HashStore(), 0, 2, timedelta(seconds=0.05))
        del os.environ["RINGLET_REPLACE_GLOO"]
        return dist.ProcessGroupGloo(dist.HashStore(), 0, 1).name()

    assert run_processes(1, main) == ["gloo"]
