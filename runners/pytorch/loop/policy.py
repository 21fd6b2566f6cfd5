"""The limits within which steps are planned, and what a prompt's tokens cost against them."""

import dataclasses
import logging

from tokenline.contract import RunnerConfig

from ..model import Model, SamplingModel
from .grammar_masks import MASK_SECONDS_PER_STEP
from .task import Task

# Work is counted in tokens at position 0. Attention about doubles a token's cost by this position.
ATTENTION_TOKENS = 2048
SCORING_WORK = 3  # extra for a token that needs logits; it also bounds the logits of one step
SMALLEST_CHUNK = 16
DRAFT_MODEL_TOKENS = 8  # a draft model's longest draft, unless `speculative_tokens` is set

logger = logging.getLogger("tokenline")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Policy:
    """The limits within which steps are planned."""

    max_running: int
    paged: bool = True
    whole_prompts: bool = False  # an encoder cannot prefill in chunks
    work_beside_streams: int = 384  # a 4,000-token prompt takes 20 steps
    work_alone: int = 1024
    work_among_callers: int = 96  # a newcomer must wait out the step that is running
    headroom_tokens: int = 128  # output that each task must have room for before another starts
    mask_seconds: float = MASK_SECONDS_PER_STEP  # past this, tasks with grammars sit a step out
    speculative_tokens: int = 0
    cheap_rows: int = 16  # drafts fill a step only up to here: more rows cost what they save
    samples_on_device: bool = False  # all rows at once, so no pick can depend on a drafted token

    def chunk(self, task: Task, start: int, work: float) -> int:
        """How many of a task's tokens, from `start`, that much work pays for."""
        num_left = len(task.token_ids) - start
        if self.whole_prompts:
            return num_left
        at_most = min(num_left, work / work_per_token(task, start))
        size = int(work / work_per_token(task, start + at_most / 2))
        return min(num_left, max(size, SMALLEST_CHUNK))


def work_per_token(task: Task, position: float) -> float:
    """What a token at this position costs, against one at position 0."""
    return 1 + position / ATTENTION_TOKENS + SCORING_WORK * task.is_scoring


def make_policy(model: Model, config: RunnerConfig) -> Policy:
    """The limits that suit this model and its device."""
    if config.speculative_tokens and (model.cache.state_bytes or not model.paged):
        logger.warning("TOKENLINE_SPECULATIVE_TOKENS is off: this model cannot take a token back.")
    default_tokens = DRAFT_MODEL_TOKENS if config.draft_model else 0
    policy = Policy(
        max_running=config.max_num_seqs,
        paged=model.paged,
        whole_prompts=model.info.is_encoder_decoder,
        speculative_tokens=config.speculative_tokens or default_tokens,
        samples_on_device=isinstance(model, SamplingModel),
    )
    if model.device.type == "cuda":  # where a step of few rows costs as much as one of many
        return dataclasses.replace(
            policy, work_beside_streams=1024, work_alone=2048, work_among_callers=512, cheap_rows=64
        )
    return policy
