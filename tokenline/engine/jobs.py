"""Checks a request against the limits and the model, and makes one job of each choice."""

from collections.abc import Iterable
from dataclasses import replace

from tokenline.contract import Job, ModelInfo
from tokenline.engine.defaults import GenerationDefaults
from tokenline.errors import BadRequestError, ContextLengthError, shown
from tokenline.request import Request
from tokenline.settings import Settings
from tokenline.text.codec import Codec
from tokenline.text.prompt import Prompt

MAX_LISTED_IDS = 1 << 20  # in `logit_bias` or `stop_token_ids`, of which each choice has a copy


def check_limits(request: Request, settings: Settings) -> None:
    settings.check("max_n", request.n, "n", "n")
    settings.check("max_stop_strings", len(request.stop), "the number of stop strings", "stop")
    settings.check("max_stop_length", sum(map(len, request.stop)), "the length of stop", "stop")
    for name in ("logprobs", "prompt_logprobs"):
        settings.check("max_logprobs", getattr(request.sampling, name) or 0, name, name)
    listed = {"logit_bias": request.sampling.logit_bias, "stop_token_ids": request.stop_token_ids}
    for name, ids in listed.items():
        if (count := request.n * len(ids)) > MAX_LISTED_IDS:
            message = f"the size of {name} times n is {count}, over the limit of {MAX_LISTED_IDS}"
            raise BadRequestError(message, param=name, code="limit_exceeded")


def make_job(
    request: Request,
    codec: Codec,
    info: ModelInfo,
    adapter: str | None,
    defaults: GenerationDefaults,
) -> tuple[Prompt, Job]:
    """Encode and check a request, and return its prompt and its first choice's job.

    It blocks while it tokenizes. `info.vocab_size` counts the tokens that the adapter adds.
    """
    prompt = codec.encode(request, info.context_length, runs_lark=info.runs_lark)
    _check_ids("prompt" if request.messages is None else "messages", prompt.ids, info.vocab_size)
    _check_ids("stop_token_ids", request.stop_token_ids, info.vocab_size)
    _check_ids("logit_bias", request.sampling.logit_bias, info.vocab_size)
    end_ids = set(request.stop_token_ids)
    if not request.ignore_eos:
        end_ids.update(token for token in codec.end_ids | prompt.end_ids if token < info.vocab_size)
    job = Job(
        prompt_ids=prompt.ids,
        max_tokens=_max_tokens(request, len(prompt.ids), info, defaults.max_new_tokens),
        sampling=defaults.sampling_for(request),
        end_ids=frozenset(end_ids),
        adapter=adapter,
        images=prompt.images,
    )
    return prompt, job


def _check_ids(param: str, ids: Iterable[int], vocab_size: int) -> None:
    for token in ids:
        if not 0 <= token < vocab_size:
            known = f"ids run from 0 to {vocab_size - 1}"
            message = f"{param} holds the token id {shown(token)}, but {known}"
            raise BadRequestError(message, param=param)


def _max_tokens(request: Request, prompt_tokens: int, info: ModelInfo, default: int | None) -> int:
    room = info.context_length - (0 if info.is_encoder_decoder else prompt_tokens)
    max_tokens = max(room, 1) if request.max_tokens is None else request.max_tokens
    if request.fit_max_tokens:
        max_tokens = min(max_tokens, max(room, 1))
    if max_tokens > room:
        is_open = request.max_tokens is None or request.fit_max_tokens
        asked = "a reply" if is_open else f"max_tokens {max_tokens}"
        raise ContextLengthError(
            # LiteLLM knows an overflow by these first words.
            f"this model's maximum context length is {info.context_length} tokens: a prompt of "
            f"{prompt_tokens} leaves {room}, too few for {asked}",
            param="prompt" if is_open else "max_tokens",
            prompt_tokens=prompt_tokens,
            context=info.context_length,
        )
    if request.sampling.min_tokens > max_tokens:
        raise BadRequestError(
            f"min_tokens is {request.sampling.min_tokens}, over max_tokens of {max_tokens}",
            param="min_tokens",
        )
    if request.max_tokens is None and default is not None:
        return min(max_tokens, max(default, request.sampling.min_tokens))
    return max_tokens


def job_of_choice(job: Job, index: int) -> Job:
    """Derive a choice's job. Each has its own seed, and only the first scores the prompt."""
    if not index:
        return job
    if (seed := job.sampling.seed) is not None:
        seed = (seed + index + 2**63) % 2**64 - 2**63  # wraps to stay in 64 bits
    return replace(job, sampling=replace(job.sampling, seed=seed, prompt_logprobs=None))
