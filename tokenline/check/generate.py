"""Runs the check's prompts on the runner, started as the service starts it."""

import asyncio
import contextlib
import random
import time
from dataclasses import dataclass, field
from pathlib import Path

from tokenline import layout
from tokenline.contract import Job, Logprobs, Runner, Sampling
from tokenline.engine import Engine
from tokenline.request import Request
from tokenline.settings import Settings

OUTPUT_TOKENS = 24
TOP_TOKENS = 20
PROMPTS = (
    "The three longest rivers in the world are",
    'def median(values: list[float]) -> float:\n    """',
    "Übersetze ins Englische: „Der Zug nach 東京 fährt um 7:45 Uhr.“\nAntwort:",
)
_PEOPLE = ("The baker", "A sailor", "Dr. Osei", "My neighbour", "The night porter", "Her cousin")
_DEEDS = ("sold", "counted", "repaired", "lost", "painted", "borrowed", "ordered")
_THINGS = ("lamps", "maps", "barrels", "violins", "ladders", "letters", "clocks", "saddles")


@dataclass(frozen=True)
class Sample:
    """One greedy reply, with the likeliest tokens at each position."""

    prompt_ids: tuple[int, ...]
    output_ids: tuple[int, ...]
    logprobs: list[Logprobs]
    cached_tokens: int
    tokens_per_second: float | None  # after the first step; None if there was no other


@dataclass
class Variant:
    """The base model or one adapter. Its last sample ran alone, and the others in the batch."""

    adapter: str | None
    vocab_size: int
    samples: list[Sample] = field(default_factory=list)


@dataclass(frozen=True)
class RunnerOutput:
    """What the runner generated. It is kept after the runner has stopped."""

    description: str  # of the back end and precision that ran
    variants: list[Variant]
    batch_seconds: float


async def run_prompts(settings: Settings, folder: Path, long_prompt_tokens: int) -> RunnerOutput:
    """Run every variant's prompts in one batch, then its longest again, from the prefix cache."""
    runner = layout.make_runner(settings, settings.runner_config(folder))
    only_this_model = {"model": str(folder), "embedding_model": None, "rerank_model": None}
    engine = Engine(settings.model_copy(update=only_this_model))
    await engine.start(runner)
    try:
        variants = [Variant(None, engine.info.vocab_size)]
        for name in settings.adapters:
            async with engine.adapters.use(name) as held:
                variants.append(Variant(name, held.vocab_size))
        prompts = _prompts(engine, long_prompt_tokens)
        batch = [(variant, ids) for variant in variants for ids in prompts]
        # Only an adapter that adds tokens has an embedding for its last id.
        batch += [
            (variant, (*prompts[0][:-1], variant.vocab_size - 1))
            for variant in variants
            if variant.vocab_size > engine.info.vocab_size
        ]
        began = time.perf_counter()
        samples = await asyncio.gather(*(_generate(engine, runner, *each) for each in batch))
        seconds = time.perf_counter() - began
        for (variant, _), sample in zip(batch, samples, strict=True):
            variant.samples.append(sample)
        for variant in variants:
            variant.samples.append(await _generate(engine, runner, variant, prompts[-1]))
        # Only the PyTorch runner describes itself.
        return RunnerOutput(getattr(runner, "description", "vLLM"), variants, seconds)
    finally:
        await engine.stop()


def _output_tokens(engine: Engine) -> int:
    return max(1, min(OUTPUT_TOKENS, engine.info.context_length // 2))


def _prompts(engine: Engine, long_prompt_tokens: int) -> list[tuple[int, ...]]:
    """The last is the long one. All are cut to fit the context."""
    room = max(1, engine.info.context_length - _output_tokens(engine))
    length, pick = min(room, long_prompt_tokens), random.Random(0)
    diary = " ".join(
        f"{pick.choice(_PEOPLE)} {pick.choice(_DEEDS)} {pick.randint(2, 99)} "
        f"{pick.choice(_THINGS)} on day {day + 1}."
        for day in range(length // 6 + 1)  # a sentence has more than 6 tokens
    )
    *short, long = (
        tuple(engine.codec.encode(Request(prompt=text), max_tokens=1 << 30).ids)
        for text in (*PROMPTS, diary)
    )
    return [*(ids[:room] for ids in short), long[:length]]


async def _generate(
    engine: Engine, runner: Runner, variant: Variant, prompt_ids: tuple[int, ...]
) -> Sample:
    async with contextlib.AsyncExitStack() as stack:
        digest = None
        if variant.adapter:
            digest = (await stack.enter_async_context(engine.adapters.use(variant.adapter))).digest
        job = Job(
            prompt_ids=prompt_ids,
            max_tokens=_output_tokens(engine),
            sampling=Sampling(temperature=0, logprobs=min(TOP_TOKENS, variant.vocab_size)),
            adapter=digest,
        )
        await runner.check(job)
        timed = [(time.perf_counter(), step) async for step in runner.generate(job)]
    (began, first), (ended, _) = timed[0], timed[-1]
    output_ids = tuple(token for _, step in timed for token in step.token_ids)
    speed = (len(output_ids) - len(first.token_ids)) / (ended - began) if ended > began else None
    logprobs = [entry for _, step in timed for entry in step.logprobs or ()]
    return Sample(prompt_ids, output_ids, logprobs, first.cached_tokens, speed)
