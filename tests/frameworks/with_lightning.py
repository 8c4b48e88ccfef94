"""Lightning starts its own ranks, and fine-tunes distilgpt2 with DDP."""

import lightning
import torch

from frameworks import report, workload


class FineTuning(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.clock, self.losses = workload.make_model().train(), workload.Clock(), []

    def prepare_data(self):
        """Around this, Lightning makes a Gloo group and waits in its `monitored_barrier`."""
        workload.make_batch()

    def train_dataloader(self):
        batch = workload.make_batch(self.global_rank, self.trainer.world_size)
        return (batch for _ in range(workload.STEPS))

    def training_step(self, batch):
        loss = self.model(**batch).loss
        self.log("loss", loss, sync_dist=True)
        return loss

    def on_train_batch_end(self, *args):
        self.losses.append(self.trainer.callback_metrics["loss"].item())
        self.clock.tick()

    def configure_optimizers(self):
        return workload.make_optimizer(self)


def main():
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    module = FineTuning()
    trainer.fit(module)
    results = {"weights": workload.sample_weights(module), "losses": torch.tensor(module.losses)}
    report.save(results, module.clock.median())
    # Lightning does not wait for the ranks that it started.
    trainer.strategy.barrier()


if __name__ == "__main__":
    main()
