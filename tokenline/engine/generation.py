"""One request while it runs: its choices' steps become deltas in one outbox.

The runner is never made to wait for a reader. Instead the outbox is bounded, and a reader that
falls too far behind loses its request.
"""

import asyncio
import time
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace

from tokenline.contract import Job, Runner, Step
from tokenline.engine.admission import Admission
from tokenline.engine.offload import LOGPROB_BYTES, offload
from tokenline.errors import BadRequestError, TokenlineError
from tokenline.events import Delta, Event, TokenLogprob, Usage
from tokenline.metrics import Metrics
from tokenline.request import Request
from tokenline.text.decode.reply import Reply

MAX_UNREAD_EVENTS = 16384
# Each choice prefills the end of the prompt. Other requests wait behind only this many of them.
MAX_PREFILLING_CHOICES = 8


class Generation:
    """Runs one request's choices, counts their tokens, and queues their deltas for a reader."""

    def __init__(
        self, request: Request, runner: Runner, admission: Admission, metrics: Metrics
    ) -> None:
        self.id = request.id
        self.caller = request.caller
        self.outbox: asyncio.Queue[Event | TokenlineError] = asyncio.Queue()
        self.began = time.monotonic()
        self.finish_reasons: dict[int, str] = {}
        self._runner = runner
        self._admission = admission
        self._metrics = metrics
        self._scores: list[TokenLogprob] | None = None
        self._scored = asyncio.Event()
        self._prefilling = asyncio.Semaphore(MAX_PREFILLING_CHOICES)
        self._choices: list[asyncio.Task[None]] = []
        self._prompt_tokens = self._cached_tokens = self._completion_tokens = 0

    @property
    def usage(self) -> Usage:
        return Usage(self._prompt_tokens, self._cached_tokens, self._completion_tokens)

    async def run(
        self, jobs: Sequence[Job], replies: Sequence[Reply], deadline: asyncio.Timeout
    ) -> None:
        """Return once each choice has had a finish reason. If one choice fails, all do."""
        self._prompt_tokens = len(jobs[0].prompt_ids)
        if jobs[0].sampling.prompt_logprobs is None:
            self._scored.set()
        try:
            async with asyncio.TaskGroup() as group:
                self._choices = [
                    group.create_task(self._run_choice(i, job, reply, deadline))
                    for i, (job, reply) in enumerate(zip(jobs, replies, strict=True))
                ]
        except BaseExceptionGroup as failures:
            raise failures.exceptions[0] from None
        finally:
            self._choices = []
        for index, reply in enumerate(replies):
            if index not in self.finish_reasons:
                self._send(reply.cancel())

    def cancel(self) -> None:
        """End the open choices with `cancelled`; the stream itself ends as usual."""
        for choice in self._choices:
            choice.cancel()

    async def _run_choice(
        self, index: int, job: Job, reply: Reply, deadline: asyncio.Timeout
    ) -> None:
        with self._admission.counted_as_waiting():
            await self._prefilling.acquire()  # if this choice ends before its first step, all do
        last_step = None
        async with self._admission.turn(deadline), aclosing(self._runner.generate(job)) as steps:
            async for step in steps:
                now = time.monotonic()
                if last_step is None:
                    self._prefilling.release()
                    delta = await self._first_delta(index, step, reply)
                else:
                    self._metrics.time_between_tokens.observe(now - last_step)
                    delta = reply.push(step)
                last_step = now
                self._send(delta)
                if delta.finish_reason:
                    return
        raise TokenlineError("the runner ended a reply with no finish reason")

    async def _first_delta(self, index: int, step: Step, reply: Reply) -> Delta:
        """The first choice counts and scores the prompt for all. The others find it cached."""
        if index == 0:
            self._metrics.time_to_first_token.observe(time.monotonic() - self.began)
            self._cached_tokens = step.cached_tokens
            self._metrics.tokens.update(prompt=self._prompt_tokens, cached=step.cached_tokens)
            if step.prompt_logprobs is not None:
                scores, last = step.prompt_logprobs, step.prompt_logprobs[-1]
                size = LOGPROB_BYTES * len(scores) * (1 + (len(last.top) if last else 0))
                self._scores = await offload(size, lambda: reply.prompt_entries(scores))
                self._scored.set()
        await self._scored.wait()
        return replace(reply.push(step), prompt_logprobs=self._scores)

    def _send(self, delta: Delta) -> None:
        if self.outbox.qsize() >= MAX_UNREAD_EVENTS:
            raise BadRequestError(
                f"the client fell {MAX_UNREAD_EVENTS} events behind", code="slow_reader"
            )
        self._completion_tokens += len(delta.token_ids)
        self._metrics.tokens["completion"] += len(delta.token_ids)
        if delta.finish_reason:
            self.finish_reasons[delta.index] = delta.finish_reason
            self._metrics.finish_reasons[delta.finish_reason] += 1
        self.outbox.put_nowait(delta)
