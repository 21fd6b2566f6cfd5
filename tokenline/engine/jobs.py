"""Checks a request against the limits and the model, and makes one job of each choice."""

from collections.abc import Iterable
from dataclasses import replace

from tokenline.contract import Job, ModelInfo
from tokenline.errors import BadRequestError
from tokenline.request import Request
from tokenline.settings import Settings
from tokenline.text.codec import Codec
from tokenline.text.prompt import Prompt

MAX_REPEATED_LOGPROBS = 1 << 20


def check_limits(request: Request, settings: Settings) -> None:
    settings.check("max_n", request.n, "n", "n")
    settings.check("max_stop_strings", len(request.stop), "the number of stop strings", "stop")
    settings.check("max_stop_length", sum(map(len, request.stop)), "the length of stop", "stop")
    for name in ("logprobs", "prompt_logprobs"):
        settings.check("max_logprobs", getattr(request.sampling, name) or 0, name, name)


def make_jobs(
    request: Request, codec: Codec, info: ModelInfo, adapter: str | None
) -> tuple[Prompt, list[Job]]:
    """Blocks while it tokenizes. `info.vocab_size` counts the tokens that the adapter adds."""
    prompt = codec.encode(request, info.context_length)
    _check_ids("prompt" if request.messages is None else "messages", prompt.ids, info.vocab_size)
    _check_ids("stop_token_ids", request.stop_token_ids, info.vocab_size)
    _check_ids("logit_bias", request.sampling.logit_bias, info.vocab_size)
    _check_repeats(request, len(prompt.ids))
    end_ids = set(request.stop_token_ids)
    if not request.ignore_eos:
        end_ids.update(token for token in codec.end_ids if token < info.vocab_size)
    job = Job(
        prompt_ids=prompt.ids,
        max_tokens=_max_tokens(request, len(prompt.ids), info),
        sampling=request.sampling,
        end_ids=frozenset(end_ids),
        adapter=adapter,
    )
    return prompt, [_choice(job, index) for index in range(request.n)]


def _check_ids(param: str, ids: Iterable[int], vocab_size: int) -> None:
    for token in ids:
        if not 0 <= token < vocab_size:
            raise BadRequestError(
                f"{param} holds the token id {token}, but ids run from 0 to {vocab_size - 1}",
                param=param,
            )


def _max_tokens(request: Request, prompt_tokens: int, info: ModelInfo) -> int:
    room = info.context_length - (0 if info.is_encoder_decoder else prompt_tokens)
    max_tokens = max(room, 1) if request.max_tokens is None else request.max_tokens
    if max_tokens > room:
        asked = "a reply" if request.max_tokens is None else f"max_tokens {max_tokens}"
        raise BadRequestError(
            f"the context is {info.context_length} tokens: a prompt of {prompt_tokens} leaves "
            f"{room}, too few for {asked}",
            param="prompt" if request.max_tokens is None else "max_tokens",
            code="context_length_exceeded",
        )
    if request.sampling.min_tokens > max_tokens:
        raise BadRequestError(
            f"min_tokens is {request.sampling.min_tokens}, over max_tokens of {max_tokens}",
            param="min_tokens",
        )
    return max_tokens


def _check_repeats(request: Request, prompt_tokens: int) -> None:
    """The prompt is scored once, but a reply repeats the scores for each choice."""
    if (num_top := request.sampling.prompt_logprobs) is None:
        return
    if (count := (request.n - 1) * prompt_tokens * (num_top + 1)) > MAX_REPEATED_LOGPROBS:
        raise BadRequestError(
            f"n of {request.n} would repeat {count} logprobs of the prompt, over the limit of "
            f"{MAX_REPEATED_LOGPROBS}",
            param="n",
            code="limit_exceeded",
        )


def _choice(job: Job, index: int) -> Job:
    if not index:
        return job
    if (seed := job.sampling.seed) is not None:
        seed = (seed + index + 2**63) % 2**64 - 2**63  # wraps to stay in 64 bits
    return replace(job, sampling=replace(job.sampling, seed=seed, prompt_logprobs=None))
