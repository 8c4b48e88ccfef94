"""Generate text with distilgpt2, each layer split between the ranks.

    pip install transformers
    torchrun --nproc-per-node 2 examples/generate_tp.py

Every token costs twelve small all_reduce calls and one all_gather, so latency is what counts.
Rank 0 also runs the whole model alone, and checks that the text is the same.
"""

import copy
import time

import torch
import torch.distributed as dist
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
PROMPT = "The fastest way to send a message is"
TOKENS = 40


def share(tensor: torch.Tensor, dim: int) -> torch.Tensor:
    return tensor.tensor_split(dist.get_world_size(), dim)[dist.get_rank()]


def split_outputs(layer: nn.Module, fused: int = 1) -> None:
    """Keep this rank's columns of each of the `fused` matrices that lie side by side."""
    for parameter in (layer.weight, layer.bias):
        parameter.data = torch.cat([share(part, -1) for part in parameter.chunk(fused, -1)], -1)
    layer.nf = len(layer.bias)


def split_inputs(layer: nn.Module) -> None:
    """Keep this rank's rows, and add up the ranks' partial results."""
    layer.weight.data = share(layer.weight, 0).clone()
    layer.bias /= dist.get_world_size()
    layer.register_forward_hook(lambda _, inputs, output: dist.all_reduce(output))


def split_vocabulary(head: nn.Linear) -> None:
    """Score this rank's words, and gather the rest. The shares need not be equal."""
    words = head.out_features
    head.weight = nn.Parameter(share(head.weight, 0).clone())

    def gather(_: nn.Module, inputs: object, mine: torch.Tensor) -> torch.Tensor:
        scores = mine.new_empty(*mine.shape[:-1], words)
        dist.all_gather(list(scores.tensor_split(dist.get_world_size(), -1)), mine)
        return scores

    head.register_forward_hook(gather)


def split(model: nn.Module) -> nn.Module:
    size = dist.get_world_size()
    if model.config.n_head % size:
        raise SystemExit(f"{size} ranks cannot share {model.config.n_head} attention heads")
    for block in model.transformer.h:
        split_outputs(block.attn.c_attn, fused=3)
        split_inputs(block.attn.c_proj)
        block.attn.split_size //= size
        block.attn.num_heads //= size
        split_outputs(block.mlp.c_fc)
        split_inputs(block.mlp.c_proj)
    split_vocabulary(model.lm_head)
    return model


def generate(model: nn.Module, prompt: torch.Tensor) -> tuple[list[int], float]:
    """The likeliest next token, again and again, and how many came in a second."""
    tokens, output = [], model(prompt, use_cache=True)
    start = time.perf_counter()
    for _ in range(TOKENS):
        token = output.logits[:, -1:].argmax(-1)
        tokens.append(token.item())
        output = model(token, past_key_values=output.past_key_values, use_cache=True)
    return tokens, TOKENS / (time.perf_counter() - start)


@torch.no_grad()
def main() -> None:
    dist.init_process_group("ringlet")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    whole = AutoModelForCausalLM.from_pretrained(MODEL).eval()
    prompt = tokenizer(PROMPT, return_tensors="pt").input_ids

    tokens, speed = generate(split(copy.deepcopy(whole)), prompt)
    if dist.get_rank() == 0:
        expected, speed_alone = generate(whole, prompt)
        print(PROMPT + tokenizer.decode(tokens))
        print(f"{dist.get_world_size()} ranks: {speed:.1f} tokens a second")
        print(f"one process: {speed_alone:.1f} tokens a second")
        if tokens != expected:
            raise SystemExit(f"One process wrote something else: {tokenizer.decode(expected)}")
        print("The text is the same as one process's.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
