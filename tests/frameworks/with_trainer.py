"""Hugging Face's Trainer asks for Gloo, gets ringlet, and fine-tunes distilgpt2 as one process
does."""

import copy
import tempfile

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import ringlet

MODEL = "distilbert/distilgpt2"
STEPS = 3
RATE = 1e-3
TEXTS = [
    "Every rank adds the same numbers in the same order, and so gets the same bits.",
    "A ring passes one chunk to the right while it takes another from the left.",
    "When a process dies, the others are told which one it was within a second.",
    "Small messages are all about latency, and large ones are all about bandwidth.",
]


def labels_of(tokens):
    """Nothing predicts the first token, and Trainer would count it in its mean."""
    return tokens.index_fill(-1, torch.tensor(0), -100)


def fine_tune_alone(model, tokens):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=RATE), []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = model(tokens, labels=labels_of(tokens)).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def fine_tune_together(model, tokens, folder):
    """Each step takes all the texts, so their order does not matter."""
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        ddp_backend="gloo",
        per_device_train_batch_size=len(TEXTS) // 2,
        max_steps=STEPS,
        optim="sgd",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = [{"input_ids": row, "labels": labels_of(row)} for row in tokens]
    trainer = Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def main():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer(TEXTS, max_length=14, truncation=True, return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(MODEL, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    alone = copy.deepcopy(model)
    with tempfile.TemporaryDirectory() as folder:
        losses = fine_tune_together(model, tokens, folder)
    gradient_bytes = sum(parameter.nbytes for parameter in model.parameters())
    assert ringlet.status().totals["all_reduce"].nbytes >= STEPS * gradient_bytes
    if dist.get_rank() == 0:
        expected = fine_tune_alone(alone, tokens)
        print(f"losses on ringlet {losses}\nin one process    {expected}")
        torch.testing.assert_close(losses, expected, rtol=1e-4, atol=0)
        torch.testing.assert_close(model.state_dict(), alone.state_dict(), rtol=1e-5, atol=1e-6)
        print(f"Trainer on ringlet matches one process after {STEPS} steps.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
