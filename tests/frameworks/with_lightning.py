"""Lightning asks for Gloo, gets ringlet, and ends with the weights of one process."""

import lightning
import torch

import ringlet
from training import STEPS, assert_same_weights, batch, make_model, train


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = make_model()

    def training_step(self, step):
        inputs, targets = batch(step, self.global_rank, self.trainer.world_size)
        self.log("rank", float(self.global_rank), sync_dist=True, batch_size=1)
        return torch.nn.functional.mse_loss(self.model(inputs), targets)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.3)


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
    module = Regression()
    trainer.fit(module, range(STEPS))
    assert_same_weights(module, train(make_model()))
    assert trainer.callback_metrics["rank"] == 0.5
    assert ringlet.status().totals["all_reduce"].calls >= STEPS
    if trainer.is_global_zero:
        print(f"Lightning on ringlet matches one process after {STEPS} steps.")


if __name__ == "__main__":
    main()
