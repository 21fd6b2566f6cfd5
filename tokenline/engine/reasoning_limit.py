"""Closes a reply's reasoning at its budget, on any runner.

The job is stopped, the closing tokens are added to the reply, and a second job goes on from there.
It finds all but the last few tokens in the prefix cache.
"""

from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import NamedTuple, Self

from tokenline.contract import Grammar, Job, Runner, Sampling, Step, Vocabulary
from tokenline.errors import TokenlineError
from tokenline.grammars.compiler import GrammarCompiler
from tokenline.text.decode.reply import ReplyDecoder
from tokenline.text.prompt import Prompt, ReasoningCutoff

MAX_EXTRA_TOKENS = 4  # past the budget, to finish a character or what may be the closing tag
_CERTAIN = 1e9  # a bias that no logit outweighs


class _Closing(NamedTuple):
    """The ids that close one choice's reasoning, and their place in its output."""

    ids: Sequence[int] = ()
    end: int = 0


class ReasoningLimit:
    """Stands in for `Runner.generate`, for the choices of a request with a reasoning budget."""

    def __init__(self, cutoff: ReasoningCutoff, grammar: Grammar | None) -> None:
        self._cutoff = cutoff
        self._grammar = grammar  # for what follows the reasoning
        self._closings: defaultdict[ReplyDecoder, _Closing] = defaultdict(_Closing)  # the latest

    @classmethod
    async def prepare(
        cls,
        prompt: Prompt,
        job: Job,
        vocabulary: Vocabulary,
        grammars: GrammarCompiler,
        runner: Runner,
    ) -> Self | None:
        """None if the budget cannot be reached. What would fail in mid-stream is refused now."""
        cutoff, grammar = prompt.cutoff, None
        if cutoff is None or cutoff.budget >= job.max_tokens:
            return None
        if cutoff.constraint:
            grammar, _ = await grammars.compile(cutoff.constraint, vocabulary)
        if job.sampling.logprobs is not None:
            await runner.check(_scoring_job(job, [], cutoff.closing_ids[0]))
        return cls(cutoff, grammar)

    async def generate(
        self, runner: Runner, job: Job, reply: ReplyDecoder
    ) -> AsyncGenerator[Step, None]:
        """Each step must be pushed to `reply` before the next is asked for.

        As with a runner, a job that was stopped goes on from its `output_ids`.
        """
        written = list(job.output_ids)
        while True:
            async with aclosing(self._next_steps(runner, job, tuple(written), reply)) as steps:
                async for step in steps:
                    written += step.token_ids
                    yield step
                    if step.finish_reason:
                        return

    async def _next_steps(
        self, runner: Runner, job: Job, written: Sequence[int], reply: ReplyDecoder
    ) -> AsyncGenerator[Step, None]:
        """The next of the closing ids, or else the model's own until the budget is spent."""
        closing, cutoff = self._closings[reply], self._cutoff
        if len(written) >= closing.end and self._is_spent(reply):
            ids = cutoff.last_closing_ids if closing.ids else cutoff.closing_ids
            closing = self._closings[reply] = _Closing(ids, len(written) + len(ids))
        reply.is_forced = len(written) < closing.end
        if reply.is_forced:
            yield await _forced_step(runner, job, written, closing.ids[len(written) - closing.end])
            return
        async with aclosing(runner.generate(self._continued(job, written, closing.end))) as steps:
            async for step in steps:
                for part in _token_by_token(step):  # so that speculation changes nothing
                    yield part
                    if self._is_spent(reply):
                        return
        raise TokenlineError("the runner ended a reply with no finish reason")

    def _continued(self, job: Job, written: Sequence[int], num_closed: int) -> Job:
        """The job that goes on from `written`. Its first `num_closed` ids are closed reasoning."""
        if not written:
            return job
        sampling = replace(job.sampling, prompt_logprobs=None)
        if not (num_closed and self._grammar):
            return replace(job, output_ids=written, sampling=sampling)
        # vLLM starts a grammar only at the end of a prompt, so the reasoning becomes part of that.
        return replace(
            job,
            prompt_ids=[*job.prompt_ids, *written[:num_closed]],
            output_ids=written[num_closed:],
            max_tokens=job.max_tokens - num_closed,
            sampling=replace(sampling, min_tokens=max(sampling.min_tokens - num_closed, 0)),
            grammar=self._grammar,
        )

    def _is_spent(self, reply: ReplyDecoder) -> bool:
        extra = reply.num_reasoning_tokens - self._cutoff.budget
        return reply.is_reasoning and extra >= (0 if reply.is_at_boundary else MAX_EXTRA_TOKENS)


def _token_by_token(step: Step) -> Iterator[Step]:
    for place, token in enumerate(step.token_ids):
        reason = step.finish_reason if place == len(step.token_ids) - 1 else None
        logprobs = step.logprobs and step.logprobs[place : place + 1]
        if place:
            yield Step([token], reason, logprobs)
        else:
            yield replace(step, token_ids=[token], finish_reason=reason, logprobs=logprobs)


async def _forced_step(runner: Runner, job: Job, written: Sequence[int], token: int) -> Step:
    """The model is asked only if the step must report something of it, as a first step does."""
    step = Step([token])
    if job.sampling.logprobs is not None or not written:
        async with aclosing(runner.generate(_scoring_job(job, written, token))) as steps:
            step = replace(await anext(steps), token_ids=[token])
    if token in job.end_ids:
        return replace(step, finish_reason="stop")
    return replace(step, finish_reason="length" if len(written) + 1 == job.max_tokens else None)


def _scoring_job(job: Job, written: Sequence[int], token: int) -> Job:
    """A job of one step. Logprobs are those of the raw logits, so the bias does not change them."""
    logprobs = job.sampling.logprobs
    sampling = Sampling(
        temperature=0,
        logit_bias={} if logprobs is None else {token: _CERTAIN},
        logprobs=logprobs,
        prompt_logprobs=None if written else job.sampling.prompt_logprobs,
    )
    return replace(
        job, output_ids=tuple(written), max_tokens=len(written) + 1, sampling=sampling, grammar=None
    )
