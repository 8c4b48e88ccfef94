"""vLLM's CPU build generates text with Pythia split between two workers.

Where vLLM has a shared-memory kernel of its own, as with AVX-512, the workers of one host use
that, and only set-up goes through torch.distributed.
"""

import time

import torch
import torch.distributed as dist
from vllm import LLM, SamplingParams
from vllm.distributed import get_tp_group

from frameworks import report, workload


class WorkerExtension:
    def read_traffic(self):
        has_own_kernel = get_tp_group().device_communicator.dist_module is not dist
        return report.traffic() | {"has_own_kernel": has_own_kernel}


def main():
    llm = LLM(
        workload.GENERATING,
        tensor_parallel_size=2,
        dtype="float32",
        enforce_eager=True,
        max_model_len=256,
        kv_cache_memory_bytes=1 << 27,
        worker_extension_cls="frameworks.with_vllm.WorkerExtension",
    )
    greedy = SamplingParams(temperature=0, max_tokens=workload.TOKENS, ignore_eos=True, logprobs=0)
    llm.generate(workload.PROMPT, greedy, use_tqdm=False)
    start = time.perf_counter()
    (output,) = llm.generate(workload.PROMPT, greedy, use_tqdm=False)[0].outputs
    seconds = (time.perf_counter() - start) / workload.TOKENS
    chosen = [top[t].logprob for t, top in zip(output.token_ids, output.logprobs, strict=True)]
    results = {"tokens": torch.tensor(output.token_ids), "log_probabilities": torch.tensor(chosen)}
    for rank, seen in enumerate(llm.collective_rpc("read_traffic")):
        report.save(results, seconds, rank, seen)


if __name__ == "__main__":
    main()
