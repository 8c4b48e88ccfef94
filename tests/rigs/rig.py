"""What a test needs of a GPU, whether real or not."""

import functools
import os
import tempfile
from datetime import timedelta

import torch
import torch.distributed as dist

import ringlet
from harness import run_processes
from ports import vacant_address


class Rig:
    """One rank's GPU. `put`, `get` and `copy` run on the current stream."""

    timeout_seconds = int(os.environ.get("_RINGLET_TEST_TIMEOUT", 30))

    def __init__(self, rank, size):
        self.rank, self.size = rank, size
        self.store = None

    def put(self, tensor):
        """A CUDA tensor with the values, the strides and the lazy bits of `tensor`."""
        return like(tensor, self.upload(tensor.untyped_storage()))

    def get(self, tensor):
        return like(tensor, self.download(tensor.untyped_storage())).resolve_conj().resolve_neg()

    def connect(self):
        """A `Communicator` of the same ranks."""
        if self.rank == 0:
            self.store.set("address", vacant_address())
        address = self.store.get("address").decode()
        return ringlet.connect(
            rank=self.rank, size=self.size, address=address, timeout=self.timeout_seconds
        )

    def serve_empty(self):
        """A real GPU has torch's own."""

    def set_timeout(self, seconds):
        dist.group.WORLD.set_timeout(timedelta(seconds=seconds))


def launcher(make_rig):
    """The value of the fixture `on_gpus`. `bound` passes `device_id=`, and `shared` gives all
    ranks one GPU. It gives what the ranks return."""

    def on_gpus(
        size, *, bound=False, shared=False, killed=(), backend="ringlet", env=(), **arguments
    ):
        def main(case, folder, rank):
            os.environ.update(env, RINGLET_SOCKET_IFNAME="lo")
            rig = make_rig(rank, size, shared)
            rig.store = dist.FileStore(f"{folder}/rigs", -1)
            dist.init_process_group(
                backend,
                store=dist.FileStore(f"{folder}/store", -1),
                rank=rank,
                world_size=size,
                timeout=timedelta(seconds=rig.timeout_seconds),
                device_id=rig.device if bound else None,
                **arguments,
            )
            result = case(rig)
            if dist.is_initialized():
                dist.destroy_process_group()
            rig.finish()
            return result

        def run(case):
            with tempfile.TemporaryDirectory() as folder:
                ranks = functools.partial(main, case, folder)
                return run_processes(size, ranks, may_die=killed, limit=2 * Rig.timeout_seconds)

        return run

    return on_gpus


def like(tensor, storage):
    facts = {
        "nbytes": storage.nbytes(),
        "data_ptr": storage.data_ptr(),
        "size": tensor.shape,
        "stride": tensor.stride(),
        "dtype": tensor.dtype,
        "device": storage.device,
        "storage_offset": tensor.storage_offset(),
    }
    if storage.device.type == "cuda":
        # The one constructor that does not ask the CUDA runtime for the device.
        made = torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(facts, storage)
    else:
        place = facts["storage_offset"], facts["size"], facts["stride"]
        made = torch.empty(0, dtype=tensor.dtype).set_(storage, *place)
    torch._C._set_conj(made, tensor.is_conj())
    torch._C._set_neg(made, tensor.is_neg())
    return made
