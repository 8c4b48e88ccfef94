"""Hugging Face's Trainer fine-tunes distilgpt2 with DDP."""

import torch
import torch.distributed as dist
from transformers import Trainer, TrainerCallback, TrainingArguments

from frameworks import report, workload


class Timer(TrainerCallback, workload.Clock):
    def on_step_end(self, *args, **kwargs):
        self.tick()


def main():
    arguments = TrainingArguments(
        report.folder(),
        use_cpu=True,
        ddp_backend="gloo",
        per_device_train_batch_size=len(workload.TEXTS) // 2,
        max_steps=workload.STEPS,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    model, batch, timer = workload.make_model(), workload.make_batch(), Timer()
    rows = [{name: batch[name][row] for name in batch} for row in range(len(workload.TEXTS))]
    optimizers = workload.make_optimizer(model), None
    trainer = Trainer(
        model, arguments, train_dataset=rows, optimizers=optimizers, callbacks=[timer]
    )
    trainer.train()
    losses = torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
    report.save({"weights": workload.sample_weights(model), "losses": losses}, timer.median())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
