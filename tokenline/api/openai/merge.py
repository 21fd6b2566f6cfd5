"""Runs the requests of a list of prompts as one event stream."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import astuple, replace
from itertools import chain

from tokenline.errors import BadRequestError
from tokenline.events import Delta, Done, Event, Start, Usage


async def merge(
    streams: Sequence[AsyncGenerator[Event, None]], n: int
) -> AsyncGenerator[Event, None]:
    """Interleave streams of `n` choices. Choice `i` of stream `s` becomes choice `s * n + i`.

    `Start` comes once every stream has started, with all their prompts' ids. If one stream
    fails, the others are closed.
    """
    inbox: asyncio.Queue[tuple[int, Event | Exception]] = asyncio.Queue(len(streams))
    all_started = asyncio.Event()

    async def forward(position: int, events: AsyncGenerator[Event, None]) -> None:
        try:
            async with aclosing(events):
                async for event in events:
                    await inbox.put((position, event))
                    await all_started.wait()
        except Exception as error:
            await inbox.put((position, error))

    tasks = [asyncio.create_task(forward(*item)) for item in enumerate(streams)]
    starts: dict[int, Start] = {}
    usages: list[Usage] = []
    try:
        while len(usages) < len(streams):
            position, event = await inbox.get()
            if isinstance(event, Exception):
                raise _with_prompt_index(event, position)
            if isinstance(event, Delta):
                yield replace(event, index=position * n + event.index)
            elif isinstance(event, Done):
                usages.append(event.usage)
            else:
                starts[position] = event
                if len(starts) == len(streams):
                    all_started.set()
                    ids = [*chain.from_iterable(starts[i].prompt_ids for i in sorted(starts))]
                    yield replace(starts[0], prompt_ids=ids)
        yield Done(Usage(*map(sum, zip(*map(astuple, usages), strict=True))))
    finally:
        for task in tasks:
            task.cancel()


def _with_prompt_index(error: Exception, position: int) -> Exception:
    """Say which prompt an error is about, if it is about one."""
    if isinstance(error, BadRequestError) and error.param in ("prompt", "max_tokens"):
        return type(error)(
            f"prompt[{position}]: {error.message}", param=error.param, code=error.code
        )
    return error
