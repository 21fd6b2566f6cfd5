"""One choice of a request, which may be preempted and resumed later."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass, field, replace

from tokenline.contract import Job, ModelInfo, Runner, Step
from tokenline.engine.reasoning_limit import ReasoningLimit
from tokenline.text.decode.reply import ReplyDecoder

UNCACHED_TOKENS = 32  # the prefix cache holds whole pages, so it lacks the end of a prompt


@dataclass(eq=False)
class Choice:
    """A job, the reply that decodes its steps, and what it has written so far."""

    index: int
    job: Job
    reply: ReplyDecoder
    runner: Runner
    reasoning_limit: ReasoningLimit | None
    can_resume: bool
    output_ids: list[int] = field(default_factory=list)
    last_step_at: float | None = None

    @property
    def num_uncached_tokens(self) -> int:
        """An estimate of the tokens to prefill.

        Later choices find the first one's prompt cached. A preempted choice may find nothing.
        """
        num_tokens = len(self.job.prompt_ids) + len(self.output_ids)
        finds_prompt_cached = self.index > 0 and not self.output_ids
        return min(num_tokens, UNCACHED_TOKENS) if finds_prompt_cached else num_tokens

    def steps(self) -> AsyncGenerator[Step, None]:
        """Start the job, or resume it after what it has written."""
        job = self.job
        if self.output_ids:
            sampling = replace(job.sampling, prompt_logprobs=None)
            job = replace(job, sampling=sampling, output_ids=tuple(self.output_ids))
        if self.reasoning_limit:
            return self.reasoning_limit.generate(self.runner, job, self.reply)
        return self.runner.generate(job)


def can_resume(job: Job, info: ModelInfo) -> bool:
    """Return whether the job would write the same text if it were preempted midway."""
    sampling = job.sampling
    is_seeded = sampling.seed is not None and sampling.temperature > 0
    has_state = is_seeded or sampling.presence_penalty or sampling.frequency_penalty or job.grammar
    return info.continues_exactly or not has_state
