"""How far quantized models' next-token distributions are from those of transformers in float32.

The float32 logprobs are kept in the file that `llama-perplexity --kl-divergence-base` reads, so
both programs score the same tokens against the same numbers.
"""

import contextlib
import re
import subprocess
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import assets, machine
from benchmarks.results import CaseResult, Series, Target
from benchmarks.setups import Programs
from runners.pytorch.load import load_model
from runners.pytorch.model import PAGE_TOKENS, Span
from runners.pytorch.selfcheck import attach_scratch
from tokenline import hub
from tokenline.contract import RunnerConfig

WINDOWS, WINDOW_TOKENS = 8, 256
FILE_KINDS = ("Q4_0", "Q4_K_M")
TARGETS = [
    Target(of="tokenline Q4_0", over=("llama.cpp Q4_0",), bound=1.1, metric="kl"),
    Target(of="tokenline Q4_K_M", over=("llama.cpp Q4_K_M",), bound=1.1, metric="kl"),
    Target(of="tokenline int4", over=("llama.cpp Q4_0",), bound=1, metric="kl"),
]
MAGIC = b"_logits_"
LOWEST_LOGPROB = -16  # llama-perplexity leaves less likely tokens out of the sum


def measure(model: str, programs: Programs, windows: int = WINDOWS) -> CaseResult:
    """The KL divergence of each quantization. Nothing is timed, so the machine may be busy."""
    reference = reference_file(model, windows)
    scored = f"{windows * len(scored_positions(WINDOW_TOKENS)):,} tokens"
    result = CaseResult(model=model, targets=TARGETS, series=[])

    def add(name: str, divergence: Callable[..., float], *arguments: object) -> None:
        series = Series(name=name, flags="", workload=scored)
        try:
            series.samples.append({"kl": divergence(reference, *arguments)})
        except assets.MissingProgramError as error:
            series.note = f"skipped: {error}"
        print(f"  {name}: {series.note or series.median('kl')}", flush=True)
        result.series.append(series)

    for kind in FILE_KINDS:
        add(f"tokenline {kind}", _tokenline_kl_on_gguf, model, kind, programs)
        add(f"llama.cpp {kind}", _llama_cpp_kl, model, kind, programs)
    for quantization in ("int4", "int8"):
        add(f"tokenline {quantization}", _tokenline_kl, assets.model_folder(model), quantization)
    return result


def reference_file(model: str, count: int) -> Path:
    def write(target: Path) -> None:
        folder = assets.model_folder(model)
        windows = _read_windows(folder, count)
        network = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        rows = torch.tensor(scored_positions(WINDOW_TOKENS))
        with torch.inference_mode():
            logits = (network(ids[None], logits_to_keep=rows).logits[0] for ids in windows)
            write_reference(target, windows, network.config.vocab_size, logits)

    return assets.cached_asset(model, f"float32-{count}x{WINDOW_TOKENS}.logprobs", write)


def scored_positions(size: int) -> range:
    """The second half of a window. As in llama-perplexity, the first half is only context."""
    return range(size // 2, size - 1)


def write_reference(target: Path, windows: Tensor, vocab: int, logits: Iterable[Tensor]) -> None:
    """Save logprobs in llama-perplexity's format. `logits` is [scored, vocab] for each window."""
    count, size = windows.shape
    with target.open("wb") as file:
        file.write(MAGIC + np.array([size, vocab, count], "<i4").tobytes())
        file.write(windows.numpy().astype("<i4").tobytes())
        for each in logits:
            logprobs = each.log_softmax(-1).numpy()
            rows = np.zeros(len(logprobs), _row_type(vocab))
            rows["step"] = step = -LOWEST_LOGPROB / 0xFFFF
            rows["lowest"] = logprobs.max(-1) + LOWEST_LOGPROB
            codes = (logprobs - rows["lowest"][:, None]) / step
            rows["codes"][:, :vocab] = codes.round().clip(0, 0xFFFF)
            file.write(rows.tobytes())


def read_reference(path: Path) -> Iterator[tuple[list[int], Tensor]]:
    """Each window's ids, and the logprobs at its scored positions."""
    with path.open("rb") as file:
        file.seek(len(MAGIC))
        size, vocab, count = map(int, np.fromfile(file, "<i4", 3))
        for ids in np.fromfile(file, "<i4", count * size).reshape(count, size):
            rows = np.fromfile(file, _row_type(vocab), len(scored_positions(size)))
            logprobs = rows["codes"][:, :vocab] * rows["step"][:, None] + rows["lowest"][:, None]
            yield ids.tolist(), torch.from_numpy(logprobs)


def mean_divergence(reference: Path, logits_of: Callable[[list[int]], Tensor]) -> float:
    """The mean KL from the reference. `logits_of` gives a window's logits where it is scored."""
    divergences = []
    for ids, expected in read_reference(reference):
        terms = expected.exp() * (expected - logits_of(ids).log_softmax(-1))
        divergences.append(terms.where(expected > LOWEST_LOGPROB, 0).sum(-1))
    return float(torch.cat(divergences).mean())


def _row_type(vocab: int) -> np.dtype[np.void]:
    return np.dtype([("step", "<f4"), ("lowest", "<f4"), ("codes", "<u2", vocab + vocab % 2)])


def _read_windows(folder: Path, count: int) -> Tensor:
    """Windows of ids, spread over the Python language reference, which every machine has."""
    text = "\n".join(topics[name] for name in sorted(topics))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    starts = (index * (len(ids) // count) for index in range(count))
    return torch.tensor([ids[start : start + WINDOW_TOKENS] for start in starts])


def _tokenline_kl(reference: Path, source: Path, quantization: str | None = None) -> float:
    folder = hub.model_folder(str(source))
    config = RunnerConfig(model=str(folder), device="cpu", quantization=quantization)
    pages, rows = range(WINDOW_TOKENS // PAGE_TOKENS), len(scored_positions(WINDOW_TOKENS))
    with contextlib.closing(load_model(config)) as model:
        print(f"  {model.description}", flush=True)
        attach_scratch(model, len(pages), num_states=1)
        return mean_divergence(
            reference,
            lambda ids: model.forward([Span(0, ids[:-1], 0, pages, rows, window_pages=pages)]),
        )


def _tokenline_kl_on_gguf(reference: Path, model: str, kind: str, programs: Programs) -> float:
    return _tokenline_kl(reference, programs.gguf(model, kind))


def _llama_cpp_kl(reference: Path, model: str, kind: str, programs: Programs) -> float:
    command: list[object] = [programs.llama("llama-perplexity")]
    command += ["--model", programs.gguf(model, kind)]
    command += ["--kl-divergence", "--kl-divergence-base", reference, "--ctx-size", WINDOW_TOKENS]
    command += ["--threads", machine.usable_cores()]
    output = subprocess.check_output([*map(str, command)], stderr=subprocess.STDOUT, text=True)
    [mean] = re.findall(r"Mean +KLD: +(\S+)", output)
    return float(mean)
