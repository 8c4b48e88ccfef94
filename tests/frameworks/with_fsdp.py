"""FSDP2 trains distilgpt2 and saves a checkpoint. Run again, on any number of ranks, it loads that
and takes the last steps."""

import torch.distributed as dist
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from frameworks import report, workload

LAST_STEPS = 2


def state_of(model, optimizer):
    weights, momenta = get_state_dict(model, optimizer)
    return {"model_state_dict": weights, "optim_state_dict": momenta}


def main():
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    model, mesh = workload.make_model(), init_device_mesh("cpu", (size,))
    for module in (*model.transformer.h, model):
        fully_shard(module, mesh=mesh)
    optimizer, batch = workload.make_optimizer(model), workload.make_batch(rank, size)
    saved, clock = report.folder() / "checkpoint", workload.Clock()
    # The steps that count for the time are the first run's.
    timing = report.folder() / "seconds"
    if timing.exists():
        state = state_of(model, optimizer)
        checkpoint.load(state, checkpoint_id=saved)
        set_state_dict(model, optimizer, **state)
        workload.train(model, optimizer, batch, LAST_STEPS, clock)
        report.save({"weights": workload.sample_weights(model)}, float(timing.read_text()))
    else:
        workload.train(model, optimizer, batch, workload.STEPS - LAST_STEPS, clock)
        checkpoint.save(state_of(model, optimizer), checkpoint_id=saved)
        if rank == 0:
            timing.write_text(str(clock.median()))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
