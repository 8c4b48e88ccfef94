"""transformers splits each layer of Pythia between the ranks, and generates text."""

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

from frameworks import report, workload


def main():
    model = AutoModelForCausalLM.from_pretrained(
        workload.GENERATING,
        dtype=torch.float32,
        distributed_config=DistributedConfig(tp_plan="auto"),
    )
    clock = workload.Clock()
    report.save(workload.generate(model, clock), clock.median())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
