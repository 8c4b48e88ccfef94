"""RINGLET_REPLACE_GLOO, and what `import torch` costs without it. Each needs a new interpreter."""

import os
import subprocess
import sys
import textwrap

import pytest
import torch.distributed as dist

from harness import run_processes
from versions import HAS_DISPATCHER, needs_replacement


def run_script(script, **variables):
    env = {name: value for name, value in os.environ.items() if not name.startswith("RINGLET_")}
    env |= {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo", **variables}
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done


@needs_replacement
def test_every_group_that_asks_for_gloo_gets_ringlet_and_rank_0_says_so_once():
    script = """
        import torch, torch.distributed as dist
        from harness import World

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
    assert run_script(script, RINGLET_REPLACE_GLOO="1").stderr.count("RINGLET_REPLACE_GLOO") == 1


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
