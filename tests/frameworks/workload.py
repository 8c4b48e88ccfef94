"""What every program here trains or generates, so that one process can give the right answer."""

import itertools
import statistics
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from training import whole

TRAINED = "distilbert/distilgpt2"
# transformers has no plan to split distilgpt2 by.
GENERATING = "EleutherAI/pythia-70m"
STEPS = 8
TOKENS = 64
PROMPT = "The fastest way to send a message is"
# Six, so that two ranks and three both get equal shares.
TEXTS = [
    "Every rank adds the same numbers in the same order, and so gets the same bits.",
    "A ring passes one chunk to the right while it takes another from the left.",
    "When a process dies, the others are told which one it was within a second.",
    "Small messages are all about latency, and large ones are all about bandwidth.",
    "A checkpoint that two ranks have written can be read by three ranks on another day.",
    "Each layer is split between the ranks, which add up their parts of the result.",
]


def make_model():
    return AutoModelForCausalLM.from_pretrained(TRAINED, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)


def make_optimizer(model):
    """With momentum, so that there is state to shard and to save."""
    return torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)


def make_batch(rank=0, size=1):
    """One rank's texts. Each step takes all of them, so their order does not matter."""
    tokenizer = AutoTokenizer.from_pretrained(TRAINED)
    tokens = tokenizer(TEXTS, max_length=14, truncation=True, return_tensors="pt").input_ids
    tokens = tokens.chunk(size)[rank]
    # Nothing predicts the first token, and Trainer would count it in its mean.
    return {"input_ids": tokens, "labels": tokens.index_fill(-1, torch.tensor(0), -100)}


def train(model, optimizer, batch, steps, clock):
    for _ in range(steps):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
        clock.tick()


def sample_weights(model):
    """One weight in 97, from all over each parameter."""
    return torch.cat([whole(each.detach()).flatten()[::97] for each in model.parameters()])


def generate(model, clock):
    """The likeliest tokens after the prompt, and the log probability of each."""

    def tick(tokens, scores):
        clock.tick()
        return scores

    output = model.generate(
        **AutoTokenizer.from_pretrained(GENERATING)(PROMPT, return_tensors="pt"),
        do_sample=False,
        max_new_tokens=TOKENS,
        eos_token_id=None,
        logits_processor=[tick],
        output_logits=True,
        return_dict_in_generate=True,
    )
    best = torch.cat(output.logits).log_softmax(-1).max(-1)
    return {"tokens": output.sequences[0, -TOKENS:], "log_probabilities": best.values}


class Clock:
    """Ticks at the end of each step or token, so the first, which sets things up, is not timed."""

    def __init__(self):
        self._ticks = []

    def tick(self):
        self._ticks.append(time.perf_counter())

    def median(self):
        return statistics.median(end - start for start, end in itertools.pairwise(self._ticks))
