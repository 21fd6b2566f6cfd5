"""Runs grammars on vLLM, whose engine compiles one for each job and hides their failures."""

import asyncio
import re
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from tokenline.contract import Grammar, Job
from tokenline.errors import UnsupportedError
from tokenline.grammars.matcher import Matcher, refusal

# The engine computes every job's mask in every step, and compiles on very few threads.
CHEAP_SECONDS = 0.002
BUDGET_SECONDS = 0.4
COMPILE_SHARE = 0.25  # a compile happens once, and a mask in every step
TOKENS_PER_TURN = 16


def lark_with_end_ids(job: Job, eos_id: int | None) -> str:
    """vLLM lets a grammar end only with the tokenizer's end id, but many models have others."""
    assert job.grammar
    others = sorted(i for i in job.end_ids - {eos_id} if i in job.grammar.vocabulary.special_ids)
    if not others:
        return job.grammar.lark
    body = re.sub(r"^[ \t]*start[ \t]*:", "whole_reply:", job.grammar.lark, count=1, flags=re.M)
    return f"{body}\nstart: whole_reply <[{','.join(map(str, others))}]>?"


async def require_whole_reply(grammar: Grammar, matcher: Matcher, ids: Sequence[int]) -> None:
    """Check a reply that ends with the tokenizer's end id, against a matcher at its start.

    A grammar that fails midway allows only that id, which vLLM reports as an ordinary stop.
    """
    for count, token in enumerate(ids[:-1], 1):
        matcher.advance(token)
        if count % TOKENS_PER_TURN == 0:  # llguidance keeps the GIL here, so a thread is no help
            await asyncio.sleep(0)
    if matcher.is_complete():
        return
    try:
        matcher.advance(ids[-1])  # the grammar may name that id itself
    except UnsupportedError:
        raise failed_midway(grammar) from None


def failed_midway(grammar: Grammar) -> UnsupportedError:
    return refusal("it is too ambiguous, or allows no value", grammar.param)


class GrammarBudget:
    """Holds back jobs with costly grammars, so that together they cannot stall the engine."""

    def __init__(self) -> None:
        self._running: list[float] = []
        self._waiting: deque[asyncio.Event] = deque()

    @asynccontextmanager
    async def share(self, grammar: Grammar | None) -> AsyncIterator[None]:
        """Wait, first come first served, until the job fits. One always does."""
        cost = grammar.mask_seconds + COMPILE_SHARE * grammar.compile_seconds if grammar else 0.0
        if cost <= CHEAP_SECONDS:
            yield
            return
        self._waiting.append(woken := asyncio.Event())
        try:
            while self._waiting[0] is not woken or not self._fits(cost):
                await woken.wait()
                woken.clear()
        finally:
            self._waiting.remove(woken)
            self._wake_first()
        self._running.append(cost)
        try:
            yield
        finally:
            self._running.remove(cost)
            self._wake_first()

    def _fits(self, cost: float) -> bool:
        return not self._running or sum(self._running) + cost <= BUDGET_SECONDS

    def _wake_first(self) -> None:
        if self._waiting:
            self._waiting[0].set()
