"""DeepSpeed fine-tunes distilgpt2 with the stage of ZeRO that the last argument names."""

import sys

import deepspeed
import torch.distributed as dist

from frameworks import report, workload


def main():
    config = {
        "train_batch_size": len(workload.TEXTS),
        "gradient_clipping": 0,
        "zero_optimization": {"stage": int(sys.argv[-1])},
        "zero_allow_untested_optimizer": True,
    }
    model, clock = workload.make_model(), workload.Clock()
    optimizer = workload.make_optimizer(model)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    batch = workload.make_batch(dist.get_rank(), dist.get_world_size())
    for _ in range(workload.STEPS):
        engine.backward(engine(**batch).loss)
        engine.step()
        clock.tick()
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        report.save({"weights": workload.sample_weights(model)}, clock.median())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
