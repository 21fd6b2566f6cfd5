"""One request while it runs: its choices' steps become deltas in one outbox.

The runner is never made to wait for a reader. Instead the outbox is bounded, and a reader that
falls too far behind loses its request.
"""

import asyncio
import time
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace

from tokenline.contract import Step
from tokenline.engine.accounts import Accounts, Totals
from tokenline.engine.choice import Choice
from tokenline.engine.offload import LOGPROB_BYTES, offload
from tokenline.engine.places import Places
from tokenline.engine.shares import Lease, Ticket
from tokenline.errors import BadRequestError, TokenlineError
from tokenline.events import Delta, Event, Start, TokenLogprob, Usage
from tokenline.metrics import Metrics
from tokenline.request import Request
from tokenline.text.decode.reply import ReplyDecoder

MAX_UNREAD_EVENTS = 16384


class Generation:
    """Runs one request's choices, counts their tokens, and queues their deltas for a reader."""

    _ticket: Ticket
    _totals: Totals

    def __init__(
        self, request: Request, places: Places, metrics: Metrics, accounts: Accounts
    ) -> None:
        self.id = request.id
        self.caller = request.caller
        self.outbox: asyncio.Queue[Event | TokenlineError] = asyncio.Queue()
        self.began = time.monotonic()
        self.start: Start | None = None
        self.adapter_name: str | None = None  # without a version; None for a blend too
        self.num_running = 0
        self.finish_reasons: dict[int, str] = {}
        self._places = places
        self._metrics = metrics
        self._accounts = accounts
        self._bucket = accounts.token_bucket(request.caller)
        self._prompt_logprobs: list[TokenLogprob] | None = None
        self._has_prompt_logprobs = asyncio.Event()
        self._choices: list[asyncio.Task[None]] = []
        self._replies: Sequence[ReplyDecoder] = ()
        self._is_prompt_counted = False
        self._prompt_tokens = self._cached_tokens = self._completion_tokens = 0

    @property
    def usage(self) -> Usage:
        reasoning = sum(reply.num_reasoning_tokens for reply in self._replies)
        return Usage(self._prompt_tokens, self._cached_tokens, self._completion_tokens, reasoning)

    async def run(
        self, start: Start, adapter_name: str | None, ticket: Ticket, choices: Sequence[Choice]
    ) -> None:
        """Return once each choice has had a finish reason. If one choice fails, all do."""
        self.start, self.adapter_name = start, adapter_name
        self.outbox.put_nowait(start)
        self._totals = self._accounts.totals_for(self.caller, adapter_name or start.adapter)
        self._ticket, self._replies = ticket, [choice.reply for choice in choices]
        self._prompt_tokens = len(choices[0].job.prompt_ids)
        if choices[0].job.sampling.prompt_logprobs is None:
            self._has_prompt_logprobs.set()
        self._bucket.spend(self._prompt_tokens)
        try:
            async with asyncio.TaskGroup() as group:
                self._choices = [group.create_task(self._run_choice(each)) for each in choices]
        except BaseExceptionGroup as failures:
            raise failures.exceptions[0] from None
        finally:
            self._choices = []
            if not ticket.has_begun:
                self._bucket.spend(-self._prompt_tokens)
        for choice in choices:
            if choice.index not in self.finish_reasons:
                self._send(choice.reply.cancel())

    def cancel(self) -> None:
        """End the open choices with `cancelled`; the stream itself ends as usual."""
        for choice in self._choices:
            choice.cancel()

    async def _run_choice(self, choice: Choice) -> None:
        """Run a choice to its end. If it is preempted, it waits for a place again and resumes."""
        was_preempted = False
        while choice.index not in self.finish_reasons:
            is_awaited = (
                choice.index == 0
                and len(self._replies) > 1
                and not self._has_prompt_logprobs.is_set()
            )
            lease = Lease(self._ticket, choice.num_uncached_tokens, choice.can_resume, is_awaited)
            async with self._places.hold(lease, was_preempted=was_preempted):
                self.num_running += 1
                try:
                    await self._run_steps(choice, lease)
                finally:
                    self.num_running -= 1
            was_preempted = True
            if choice.index not in self.finish_reasons:
                self._metrics.num_preempted += 1

    async def _run_steps(self, choice: Choice, lease: Lease) -> None:
        async with aclosing(choice.steps()) as steps:
            async for step in steps:
                now = time.monotonic()
                if choice.last_step_at is None:
                    await self._on_first_step(choice, step)
                    delta = replace(choice.reply.push(step), prompt_logprobs=self._prompt_logprobs)
                else:
                    self._metrics.time_between_tokens.observe(now - choice.last_step_at)
                    delta = choice.reply.push(step)
                self._places.end_prefill(lease)
                choice.last_step_at = now
                choice.output_ids += step.token_ids
                self._send(delta)
                if delta.finish_reason:
                    return
        raise TokenlineError("the runner ended a reply with no finish reason")

    async def _on_first_step(self, choice: Choice, step: Step) -> None:
        """Handle a choice's first step. Choice 0 counts and scores the prompt for all of them."""
        if choice.index == 0 and not self._is_prompt_counted:
            self._is_prompt_counted = True
            self._metrics.time_to_first_token.observe(time.monotonic() - self.began)
            self._cached_tokens = step.cached_tokens
            self._metrics.tokens.update(prompt=self._prompt_tokens, cached=step.cached_tokens)
            self._totals.requests += 1
            self._totals.prompt_tokens += self._prompt_tokens
            self._totals.cached_tokens += step.cached_tokens
        if step.prompt_logprobs is not None:
            scores, last = step.prompt_logprobs, step.prompt_logprobs[-1]
            size = LOGPROB_BYTES * len(scores) * (1 + (len(last.top) if last else 0))
            self._prompt_logprobs = await offload(
                size, lambda: choice.reply.prompt_logprobs(scores)
            )
            self._has_prompt_logprobs.set()
        await self._has_prompt_logprobs.wait()

    def _send(self, delta: Delta) -> None:
        if self.outbox.qsize() >= MAX_UNREAD_EVENTS:
            raise BadRequestError(
                f"the client fell {MAX_UNREAD_EVENTS} events behind", code="slow_reader"
            )
        num_tokens = len(delta.token_ids)
        self._completion_tokens += num_tokens
        self._metrics.tokens["completion"] += num_tokens
        self._totals.completion_tokens += num_tokens
        self._bucket.spend(num_tokens)
        self._places.charge(self._ticket.share, num_tokens)
        if delta.finish_reason:
            self.finish_reasons[delta.index] = delta.finish_reason
            self._metrics.finish_reasons[delta.finish_reason] += 1
        self.outbox.put_nowait(delta)
