"""The right answers: the same training and generation in one process, with no group."""

import torch
from transformers import AutoModelForCausalLM

from frameworks import report, workload


def main():
    model, batch, clock = workload.make_model(), workload.make_batch(), workload.Clock()
    optimizer, losses = workload.make_optimizer(model), []
    before = workload.sample_weights(model)
    model.register_forward_hook(lambda _, inputs, output: losses.append(output.loss.item()))
    workload.train(model, optimizer, batch, workload.STEPS, clock)
    results = {"weights": workload.sample_weights(model), "losses": torch.tensor(losses)}
    # Or a run that trained on one rank's texts alone would pass for right.
    assert (results["weights"] - before).abs().max() > 1e-4

    model = AutoModelForCausalLM.from_pretrained(workload.GENERATING, dtype=torch.float32)
    results |= workload.generate(model, clock)
    torch.save(results, report.folder() / "alone.pt")


if __name__ == "__main__":
    main()
