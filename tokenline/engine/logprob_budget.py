"""Bounds the logprobs that one reply holds in memory."""

from dataclasses import replace

from tokenline.contract import Job
from tokenline.request import Request
from tokenline.settings import Settings


class LogprobBudget:
    """Counts each token's logprob and its alternatives. A list of prompts shares one budget.

    A stream lets go of what it has sent, so only a whole reply pays for generated tokens.
    """

    def __init__(self, settings: Settings, *, is_whole: bool) -> None:
        self._settings = settings
        self._is_whole = is_whole
        self._num_logprobs = 0

    def fit(self, request: Request, job: Job) -> Job:
        """Refuse a job that could hold too many. With no `max_tokens`, it gets what is left."""
        sampling = request.sampling
        if sampling.prompt_logprobs is not None:  # scored once, but repeated for each choice
            self._num_logprobs += request.n * len(job.prompt_ids) * (sampling.prompt_logprobs + 1)
            self._check("the prompt's tokens", "prompt")
        if sampling.logprobs is not None and self._is_whole:
            per_token = request.n * (sampling.logprobs + 1)
            if request.max_tokens is None or request.fit_max_tokens:
                room = (self._settings.max_reply_logprobs - self._num_logprobs) // per_token
                least = max(sampling.min_tokens, 1)
                job = replace(job, max_tokens=min(job.max_tokens, max(room, least)))
            self._num_logprobs += per_token * job.max_tokens
            self._check("max_tokens and any scored prompt", "max_tokens")
        return job

    def _check(self, tokens: str, param: str) -> None:
        what = f"the number of logprobs in the reply (for {tokens}, times n and the alternatives)"
        self._settings.check("max_reply_logprobs", self._num_logprobs, what, param)
