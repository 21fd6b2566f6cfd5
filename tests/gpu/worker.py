"""One part of the check, in a process of its own: a failed kernel can spoil a whole process.

It adds a line of JSON to a file for each result, so those before a crash or a timeout are kept.
"""

import json
import random
import sys
import time
import traceback
from functools import partial
from pathlib import Path

import torch
import transformers

from tests.gpu.kernels import KERNEL_CASES
from tests.gpu.models import MODEL_CASES
from tests.gpu.sampling import SAMPLING_CASES
from tests.gpu.servers import SERVERS, bytes_per_token

LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
QWEN3 = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "tie_word_embeddings": True}
_SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads"
_SIZES += " num_key_value_heads head_dim"
SHAPES = {
    "Qwen3-0.6B": (QWEN3, (151936, 1024, 3072, 28, 16, 8, 128)),
    "Llama-3.1-8B": (LLAMA, (128256, 4096, 14336, 32, 32, 8, 128)),
    "tiny": (LLAMA, (300, 32, 48, 1, 1, 1, 32)),
}
# By name: clients, and the adapters that they take turns with.
LOADS = {"1 client": (1, 0), "64 clients": (64, 0), "256 clients": (256, 0), "8 adapters": (64, 8)}
PROMPT_TOKENS = OUTPUT_TOKENS = 128


def run_tests(report, device, share, shares):
    torch.set_num_threads(1)  # several run at once, and a container may see all of a host's cores
    cases = {
        f"{name} ({dtype})": partial(case, dtype=getattr(torch, dtype))
        for dtype in ("float32", "bfloat16")
        for name, case in KERNEL_CASES.items()
    }
    cases = MODEL_CASES | SAMPLING_CASES | cases
    if device.type == "cpu":  # `make test-triton` runs the rest by itself
        cases = {name: cases[name] for name in ("seeds", "rope (float32)", "lfm2")}
    for name in list(cases)[int(share) :: int(shares)]:
        try:
            cases[name](device)
            report(test=name, error=None)
        except Exception as error:
            traceback.print_exc()
            report(test=name, error=f"{type(error).__name__}: {' '.join(str(error).split())[:200]}")


def run_benchmark(report, device, server, shape):
    kind, sizes = SHAPES[shape]
    sizes = dict(zip(_SIZES.split(), sizes, strict=True))
    config, pick = transformers.AutoConfig.for_model(**kind, **sizes), random.Random(0)
    dtype, most, prompt, output = torch.bfloat16, 256, PROMPT_TOKENS, OUTPUT_TOKENS
    if device.type == "cpu":
        dtype, most, prompt, output = torch.float32, 2, 3, 2
    with SERVERS[server](config, device, dtype, most, max(64, prompt + output)) as generate:
        for load, (clients, adapters) in LOADS.items():
            if adapters and server != "tokenline":
                continue
            options = {"adapters": min(adapters, most)} if adapters else {}
            for tokens in (max(1, output // 16), output):  # the first round warms up
                ids = range(config.vocab_size)
                prompts = [pick.choices(ids, k=prompt) for _ in range(min(clients, most))]
                began = time.perf_counter()
                written = generate(prompts, tokens, **options)
                rate = written / (time.perf_counter() - began)
            assert written == len(prompts) * output, f"it wrote {written} tokens"
            report(shape=shape, server=server, load=load, rate=rate)
            if (server, clients) == ("tokenline", 1):
                share = rate * bytes_per_token(config, dtype) / _bandwidth(device)
                report(shape=shape, server=server, load="bandwidth", rate=share)


def _bandwidth(device):
    """The peak, in bytes a second, from the memory's clock and bus."""
    from triton.testing import get_dram_gbps

    return get_dram_gbps(device.index) * 1e9 if device.type == "cuda" else float("inf")


def main(results, device, part, *arguments):
    def report(**fields):
        with Path(results).open("a") as file:
            print(json.dumps(fields), file=file)

    {"tests": run_tests, "benchmark": run_benchmark}[part](report, torch.device(device), *arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
