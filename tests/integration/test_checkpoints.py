"""Distributed checkpoints: saved on some ranks, they resume on others as one process would."""

import pytest
import torch
import torch.distributed.checkpoint as checkpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from training import assert_same_weights, make_model, train


def sharded_model(size, seed=0):
    return fully_shard(make_model(seed), mesh=init_device_mesh("cpu", (size,)))


@pytest.mark.parametrize("how", ["blocking", "async"])
def test_training_resumes_on_another_number_of_ranks(world, tmp_path, how):
    def save(rank):
        model = train(sharded_model(3), rank, 3, steps=range(2))
        if how == "blocking":
            checkpoint.save(model.state_dict(), checkpoint_id=tmp_path)
            return
        # The saving thread needs a group of its own, or its calls would race with training's.
        group = torch.distributed.new_group()
        saved = checkpoint.async_save(
            model.state_dict(), checkpoint_id=tmp_path, process_group=group
        )
        train(model, rank, 3)
        saved.result()

    def resume(rank):
        model = sharded_model(2, seed=1)
        state = model.state_dict()
        checkpoint.load(state, checkpoint_id=tmp_path)
        model.load_state_dict(state)
        assert_same_weights(train(model, rank, 2, steps=range(2, 4)), train(make_model()))

    world.run(3, save)
    world.run(2, resume)
