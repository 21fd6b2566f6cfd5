"""`tokenline bench`: the load generator, for any OpenAI-compatible endpoint."""

import asyncio
import json
import random
from typing import Annotated, Any

from typer import Option

from tokenline.cli.common import DEFAULT_TIMEOUT, Endpoint, PlainApiKey, Timeout, console, fail
from tokenline.client.url import DEFAULT_ENDPOINT

TIMINGS = {
    "time_to_first_token_ms": "time to first token",
    "time_between_tokens_ms": "time between tokens",
    "request_time_ms": "whole request",
}


def bench(
    endpoint: Endpoint = DEFAULT_ENDPOINT,
    model: Annotated[
        list[str] | None,
        Option(help="Repeat it to take models in turn.", show_default="the first one listed"),
    ] = None,
    clients: Annotated[int, Option(min=1, max=10_000, help="Requests at once.")] = 16,
    requests: Annotated[int | None, Option(min=1, show_default="one per client")] = None,
    prompt_tokens: Annotated[int, Option(min=1, help="Random words in each prompt.")] = 128,
    shared_tokens: Annotated[int, Option(min=0, help="Words that all prompts begin with.")] = 0,
    output_tokens: Annotated[int, Option(min=1)] = 128,
    chat: Annotated[bool, Option("--chat", help="Use /v1/chat/completions.")] = False,
    ignore_eos: Annotated[
        bool, Option(help="Ask for exactly --output-tokens, and fail on any other count.")
    ] = True,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of a table.")] = False,
    api_key: PlainApiKey = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Measure an OpenAI-compatible endpoint's throughput and latency."""
    from tokenline import loadgen

    generator = loadgen.LoadGenerator(endpoint, api_key, timeout)
    rng = random.Random()
    shared = loadgen.random_words(shared_tokens, rng)

    def body(name: str, max_tokens: int) -> dict[str, Any]:
        prompt = shared + loadgen.random_words(prompt_tokens, rng)
        return loadgen.request_body(name, prompt, max_tokens, chat=chat, ignore_eos=ignore_eos)

    async def measure() -> dict[str, Any]:
        names = model or [await generator.first_model()]
        await generator.run([body(name, 2) for name in names], clients=1)  # warms up
        bodies = [body(names[i % len(names)], output_tokens) for i in range(requests or clients)]
        traces = await generator.run(bodies, clients)
        return {"models": names, "clients": clients} | loadgen.summarize(traces)

    try:
        summary = asyncio.run(measure())
    except loadgen.LoadError as error:
        fail(str(error))
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        _print_table(summary)


def _print_table(summary: dict[str, Any]) -> None:
    from rich.table import Column, Table

    statistics = summary["request_time_ms"]
    table = Table("ms", *(Column(name, justify="right") for name in statistics), box=None)
    for key, label in TIMINGS.items():
        if summary[key]:
            table.add_row(label, *(f"{value:.1f}" for value in summary[key].values()))
    print(
        "{tokens_per_second:.1f} output tokens/s: {requests} requests in {seconds:.2f} s, with "
        "{prompt_tokens} tokens in ({cached_tokens} cached) and {output_tokens} out\n".format(
            **summary
        )
    )
    console().print(table)
