"""Checks a request against the limits and the model, and makes one job of each choice."""

from collections.abc import Iterable
from dataclasses import replace

from tokenline.contract import Grammar, Job, ModelInfo
from tokenline.errors import BadRequestError
from tokenline.request import Request
from tokenline.settings import PREFIX, Settings
from tokenline.text.codec import Codec
from tokenline.text.prompt import Prompt


def check_limits(request: Request, settings: Settings) -> None:
    sampling = request.sampling
    for param, what, size, setting in (
        ("n", "n", request.n, "max_n"),
        ("messages", "the number of messages", len(request.messages or ()), "max_messages"),
        ("stop", "the number of stop strings", len(request.stop), "max_stop_strings"),
        (
            "stop",
            "a stop string's length",
            max(map(len, request.stop), default=0),
            "max_stop_length",
        ),
        ("logprobs", "logprobs", sampling.logprobs or 0, "max_logprobs"),
        ("prompt_logprobs", "prompt_logprobs", sampling.prompt_logprobs or 0, "max_logprobs"),
    ):
        limit = getattr(settings, setting)
        if size > limit:
            raise BadRequestError(
                f"{what} is {size}, over the limit of {limit} ({PREFIX}{setting.upper()})",
                param=param,
                code="limit_exceeded",
            )


def make_jobs(
    request: Request, codec: Codec, info: ModelInfo, adapter: str | None
) -> tuple[Prompt, list[Job]]:
    """Blocks while it tokenizes. `info.vocab_size` counts the tokens that the adapter adds."""
    prompt = codec.encode(request, info.context_length)
    _check_ids("prompt" if request.messages is None else "messages", prompt.ids, info.vocab_size)
    _check_ids("stop_token_ids", request.stop_token_ids, info.vocab_size)
    _check_ids("logit_bias", request.sampling.logit_bias, info.vocab_size)
    end_ids = set(request.stop_token_ids)
    if not request.ignore_eos:
        end_ids.update(token for token in codec.end_ids if token < info.vocab_size)
    schema = prompt.json_schema
    job = Job(
        prompt_ids=prompt.ids,
        max_tokens=_max_tokens(request, len(prompt.ids), info),
        sampling=request.sampling,
        end_ids=frozenset(end_ids),
        adapter=adapter,
        grammar=None if schema is None else Grammar(schema, codec.vocabulary),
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


def _choice(job: Job, index: int) -> Job:
    if job.sampling.seed is None:
        return job
    seed = (job.sampling.seed + index + 2**63) % 2**64 - 2**63  # wraps to stay in 64 bits
    return replace(job, sampling=replace(job.sampling, seed=seed))
