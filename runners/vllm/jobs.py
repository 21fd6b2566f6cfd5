"""From a `Job` to vLLM's sampling parameters, and from its outputs to `Step`s."""

import asyncio
import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Self

from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

from tokenline.contract import Grammar, Job, Logprobs, Sampling, Step
from tokenline.errors import TokenlineError, UnsupportedError, first_line
from tokenline.grammars.matcher import Matcher, Matchers

from .grammars import failed_midway, lark_with_end_ids, require_whole_reply

logger = logging.getLogger("tokenline")

LOWEST_TEMPERATURE = 0.01  # vLLM raises any lower one to this
# Past these two, a GPU worker raises in the middle of a step, which kills the engine.
MAX_BIASES = 1024
MAX_END_IDS = 128
_CONSTRAINTS = "a JSON schema, choices, a regular expression, a grammar or a forced tool call"

# For other backends than guidance, whose checks compile the schema and must not hold up tokenizing.
_schema_checks = ThreadPoolExecutor(1, "schema-check")


class _Params(SamplingParams):  # type: ignore[misc]
    def update_from_generation_config(self, *_: Any) -> None:
        """vLLM would add the model's end ids, and `min_tokens` would then forbid them."""

    def verify(self, *_: Any) -> None:
        """`Submission.checked` has done this, and off the event loop where it is slow."""


@dataclass(frozen=True)
class Submission:
    """A job as vLLM takes it."""

    job: Job
    prompt_ids: list[int]
    params: Any
    eos_id: int | None
    matcher: Matcher | None  # at its start; for checking the finished reply
    output_ids: list[int] = field(default_factory=list)

    @classmethod
    async def checked(cls, job: Job, llm: Any, matchers: Matchers) -> Self:
        if not job.grammar:
            return cls._build(job, llm, None)
        if _uses_guidance(llm):
            return cls._build(job, llm, await matchers.make(job.grammar))
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(_schema_checks, cls._build, job, llm, None)

    @classmethod
    def _build(cls, job: Job, llm: Any, matcher: Matcher | None) -> Self:
        _refuse_what_vllm_lacks(job, llm)
        prompt_ids = [*job.prompt_ids, *job.output_ids]  # vLLM cannot be given an output so far
        options: dict[str, Any] = {"temperature": 0, "max_tokens": 1}  # only to read the prompt
        if job.max_tokens:
            options = _sampling_options(job)
        if job.grammar and job.max_tokens:
            options["structured_outputs"] = _structured_outputs(job.grammar, llm)
        if len(prompt_ids) == llm.model_config.max_model_len:
            # vLLM needs room for one new token, so the prompt's last is forced as that token.
            options["logit_bias"] = {prompt_ids.pop(): 1e9}
            options["logprobs"] = job.sampling.prompt_logprobs
        config = llm.vllm_config
        try:
            params = _Params(
                **options,
                prompt_logprobs=job.sampling.prompt_logprobs,
                ignore_eos=True,
                detokenize=False,
                output_kind=RequestOutputKind.DELTA,
                skip_clone=True,
            )
            SamplingParams.verify(
                params,
                config.model_config,
                config.speculative_config,
                config.structured_outputs_config,
                llm.renderer.tokenizer,
            )
        except (VLLMValidationError, ValueError) as error:
            param = getattr(error, "parameter", None)
            if job.grammar and param not in options:
                param = job.grammar.param
            message = f"vLLM cannot run this request: {first_line(error)[:300]}"
            raise UnsupportedError(message, param=param) from error
        if matcher and params.structured_outputs:
            params.structured_outputs.grammar = lark_with_end_ids(job, _eos_id(llm))
        return cls(job, prompt_ids, params, _eos_id(llm), matcher)

    @property
    def prompt(self) -> dict[str, Any]:
        salt = {"cache_salt": self.job.cache_salt} if self.job.cache_salt else {}
        return {"type": "token", "prompt_token_ids": self.prompt_ids, **salt}

    async def step(self, output: Any) -> Step:
        """The `Step` for one of vLLM's outputs."""
        sampling, choice = self.job.sampling, output.outputs[0]
        if self.job.grammar and choice.finish_reason == "error":  # it could not take a token
            raise failed_midway(self.job.grammar)
        if choice.finish_reason not in (None, "stop", "length"):
            logger.error("vLLM ended a request with %r.", choice.finish_reason)
            raise TokenlineError("vLLM failed on this request.")
        is_first = not self.output_ids
        self.output_ids.extend(choice.token_ids)
        ended_by_eos = choice.finish_reason == "stop" and self.output_ids[-1] == self.eos_id
        if self.job.grammar and self.matcher and ended_by_eos:
            await require_whole_reply(self.job.grammar, self.matcher, self.output_ids)
        logprobs = None
        if sampling.logprobs is not None and self.job.max_tokens:
            places = zip(choice.token_ids, choice.logprobs, strict=True)
            logprobs = [_logprobs(*place, sampling.logprobs) for place in places]
        if not is_first:
            return Step(choice.token_ids, choice.finish_reason, logprobs)
        return Step(
            choice.token_ids if self.job.max_tokens else [],
            choice.finish_reason,
            logprobs,
            output.num_cached_tokens or 0,
            self._prompt_logprobs(output),
        )

    def _prompt_logprobs(self, output: Any) -> list[Logprobs | None] | None:
        if (count := self.job.sampling.prompt_logprobs) is None:
            return None
        scores = list(output.prompt_logprobs[1:])
        if len(self.prompt_ids) < len(self.job.prompt_ids):
            scores += output.outputs[0].logprobs
        places = zip(self.job.prompt_ids[1:], scores, strict=True)
        return [None, *(_logprobs(*place, count) for place in places)]


def _refuse_what_vllm_lacks(job: Job, llm: Any) -> None:
    for param, count, limit in (
        ("logit_bias", len(job.sampling.logit_bias), MAX_BIASES),
        ("stop_token_ids", len(job.end_ids), MAX_END_IDS),
    ):
        if count > limit:
            message = f"On vLLM, {param} may hold {limit} tokens, not {count}."
            raise UnsupportedError(message, param=param)
    if not job.grammar:
        return
    if job.sampling.logprobs is not None:
        raise UnsupportedError(
            f"On vLLM, logprobs cannot go with {_CONSTRAINTS}: "
            "it reports them only after the grammar has changed them.",
            param="logprobs",
        )
    # Its grammars end with this id alone, and what followed it would be free text.
    if llm.renderer.tokenizer and llm.renderer.tokenizer.eos_token_id not in job.end_ids:
        raise UnsupportedError(
            f"On vLLM, ignore_eos cannot go with {_CONSTRAINTS}.",
            param="ignore_eos",
        )


def _sampling_options(job: Job) -> dict[str, Any]:
    sampling, num_written = job.sampling, len(job.output_ids)
    return {
        "max_tokens": job.max_tokens - num_written,
        "min_tokens": max(min(sampling.min_tokens, job.max_tokens) - num_written, 0),
        "stop_token_ids": list(job.end_ids),
        "temperature": _temperature(sampling),
        "top_p": sampling.top_p,
        "top_k": min(sampling.top_k, 2**31 - 1),
        "min_p": sampling.min_p,
        "repetition_penalty": sampling.repetition_penalty,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "logit_bias": dict(sampling.logit_bias) or None,
        "seed": _seed(job),
        "logprobs": sampling.logprobs,
    }


def _seed(job: Job) -> int | None:
    """A job that goes on gets another seed, or it would repeat the draws of its start."""
    if job.sampling.seed is None:
        return None
    seed = (job.sampling.seed + (len(job.output_ids) << 32) + 2**63) % 2**64 - 2**63
    return 2**63 - 1 if seed == -1 else seed  # to vLLM, -1 is no seed


def runs_lark(llm: Any) -> bool:
    """Whether it runs a Lark grammar, which takes the guidance backend and a fast tokenizer."""
    return _uses_guidance(llm) and bool(getattr(llm.renderer.tokenizer, "is_fast", False))


def _uses_guidance(llm: Any) -> bool:
    return bool(llm.vllm_config.structured_outputs_config.backend == "guidance")


def _eos_id(llm: Any) -> int | None:
    return llm.renderer.tokenizer.eos_token_id if llm.renderer.tokenizer else None


def _structured_outputs(grammar: Grammar, llm: Any) -> Any:
    if _uses_guidance(llm):
        # A stand-in until vLLM's checks are over: they would compile the grammar for every job.
        return StructuredOutputsParams(grammar='start: "a"')
    if grammar.json_schema is None:
        raise UnsupportedError(
            "On vLLM, an enforced tool call, choices, a regular expression, a grammar, or a JSON "
            "reply that is more than one JSON value, needs the guidance backend for structured "
            "outputs, and this server runs another.",
            param=grammar.param,
        )
    return StructuredOutputsParams(json=grammar.json_schema)


def _temperature(sampling: Sampling) -> float:
    """The nearest temperature that vLLM has."""
    if sampling.temperature < LOWEST_TEMPERATURE / 2:
        return 0.0
    return max(sampling.temperature, LOWEST_TEMPERATURE)


def _logprobs(token_id: int, scores: Mapping[int, Any], count: int) -> Logprobs:
    """`scores` holds the likeliest `count` tokens and, if it is not among them, this one."""
    best = sorted(((other, score.logprob) for other, score in scores.items()), key=lambda x: -x[1])
    return Logprobs(scores[token_id].logprob, best[:count])
