"""Runs the check and prints its report. The runner stops before transformers loads the model."""

import asyncio
import ctypes
import gc
import sys
from collections.abc import Callable

import torch
import transformers

from tokenline.check.compare import Agreement, compare, pick_tolerance
from tokenline.check.generate import RunnerOutput, Variant, run_prompts
from tokenline.check.reference import expected_logprobs, is_widened
from tokenline.errors import TokenlineError, first_line
from tokenline.hub import model_folder
from tokenline.settings import Settings

_COLUMNS = "{:<{width}}  {:>6}  {:>8}  {:>11}  {:>6}  {:>6}  {:>8}  {}"
_HEADINGS = ("", "tokens", "mean KL", "largest gap", "top-1", "cached", "tokens/s", "")


def run_check(
    settings: Settings,
    reference_dtype: str,
    long_prompt_tokens: int,
    print_line: Callable[[str], object],
) -> list[str]:
    """Print the report, and return the names of the variants that do not match."""
    transformers.logging.disable_progress_bar()
    folder = model_folder(settings.model)
    quantization = settings.runner_config(folder).quantization
    output = asyncio.run(run_prompts(settings, folder, long_prompt_tokens))
    reference = f"transformers {transformers.__version__} in {reference_dtype}"
    if is_widened(settings, folder):
        reference += ", on the file's weights as tokenline reads them"
    tolerance = pick_tolerance(output.description, settings.dtype, quantization, reference_dtype)
    width = max(len(_name(variant)) for variant in output.variants)
    print_line(f"model      {settings.model}")
    print_line(f"path       {output.description}")
    print_line(f"batch      {_describe_batch(output)}")
    print_line(f"reference  {reference}")
    print_line("tolerance  for {}: mean KL {:g}, largest gap {:g}".format(*tolerance))
    print_line("\n" + _COLUMNS.format(*_HEADINGS, width=width).rstrip())

    mismatches = []
    for variant in output.variants:
        _free_last_model()
        try:
            expected = torch.cat([*expected_logprobs(settings, folder, variant, reference_dtype)])
        except Exception as error:
            message = f"transformers and peft cannot run {_name(variant)}: {first_line(error)}"
            raise TokenlineError(message) from error
        actual = [entry for sample in variant.samples for entry in sample.logprobs]
        agreement = compare(actual, expected)
        is_match = agreement.is_within(tolerance)
        verdict = "ok" if is_match else "MISMATCH"
        print_line(_COLUMNS.format(*_cells(variant, agreement), verdict, width=width))
        if not is_match:
            mismatches.append(_name(variant))
    return mismatches


def _free_last_model() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    # glibc keeps what the runner's thread freed, and this thread would not reuse it.
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def _name(variant: Variant) -> str:
    return f"adapter {variant.adapter}" if variant.adapter else "the base model"


def _describe_batch(output: RunnerOutput) -> str:
    samples = [sample for variant in output.variants for sample in variant.samples[:-1]]
    tokens_in = sum(len(sample.prompt_ids) for sample in samples)
    tokens_out = sum(len(sample.output_ids) for sample in samples)
    return (
        f"{len(samples)} prompts, {tokens_in} tokens in and {tokens_out} out, "
        f"in {output.batch_seconds:.2f} s"
    )


def _cells(variant: Variant, agreement: Agreement) -> list[object]:
    alone = variant.samples[-1]
    return [
        _name(variant),
        agreement.num_tokens,
        f"{agreement.divergence:.1e}",
        f"{agreement.gap:.4f}",
        f"{agreement.top_1:.1%}",
        alone.cached_tokens,
        f"{alone.tokens_per_second:.1f}" if alone.tokens_per_second else "-",
    ]
