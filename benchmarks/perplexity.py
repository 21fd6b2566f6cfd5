"""Perplexity of the compiled path, in 16 bits and in int8, beside transformers in float32.

The text is the Python language reference as `pydoc_data.topics` holds it, so every machine has it.
Run `python -m benchmarks.perplexity`.
"""

import argparse
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from runners.pytorch.load import load_model
from runners.pytorch.model import PAGE_TOKENS, Model, Span
from runners.pytorch.selfcheck import attach_scratch
from tokenline.contract import RunnerConfig
from tokenline.hub import model_folder

Logits = Callable[[Sequence[int]], Tensor]  # ids -> [len(ids), vocab]


def read_windows(folder: Path, count: int, size: int) -> list[list[int]]:
    """`count` runs of `size` tokens, spread evenly over the text."""
    text = "\n".join(topics[name] for name in sorted(topics))
    ids = AutoTokenizer.from_pretrained(folder).encode(
        text, add_special_tokens=False, verbose=False
    )
    if count * size > len(ids):
        raise SystemExit(f"The text has only {len(ids):,} tokens, not {count} x {size}")
    return [ids[index * (len(ids) // count) :][:size] for index in range(count)]


def perplexity(logits: Logits, windows: Sequence[Sequence[int]]) -> float:
    losses = [
        float(torch.nn.functional.cross_entropy(logits(ids[:-1]), torch.tensor(ids[1:])))
        for ids in windows
    ]
    return math.exp(sum(losses) / len(losses))


def logits_of(model: Model, size: int) -> Logits:
    pages = range(-(-size // PAGE_TOKENS))
    attach_scratch(model, len(pages), num_states=1)
    return lambda ids: model.forward([Span(0, ids, 0, pages, len(ids), window_pages=pages)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=512, help="in each window")
    options = parser.parse_args()
    if options.windows < 1 or options.tokens < 2:
        parser.error("it takes at least 1 window of 2 tokens")
    folder = model_folder(options.model)
    windows = read_windows(folder, options.windows, options.tokens)

    network = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.inference_mode():
        plain = perplexity(lambda ids: network(torch.tensor([ids])).logits[0], windows)
    print(f"{plain:8.4f}           transformers, float32", flush=True)
    for quantization in (None, "int8"):
        model = load_model(RunnerConfig(model=str(folder), device="cpu", quantization=quantization))
        value = perplexity(logits_of(model, options.tokens), windows)
        print(f"{value:8.4f}  {value / plain - 1:+7.2%}  {model.description}", flush=True)
        model.close()


if __name__ == "__main__":
    main()
