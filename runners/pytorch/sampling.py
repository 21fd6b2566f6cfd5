"""Picks each job's tokens from its own rows of logits, with its own random numbers.

It works in numpy, one row at a time: no row can affect another, and PyTorch's threads, which spin
when woken, stay asleep. A token's random numbers follow from the seed and its place in the output,
so a seed gives one sample however the job was batched, preempted, continued or drafted.
"""

import copy
import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tokenline.contract import Job, Logprobs, Sampling
from tokenline.errors import AdapterError, BadRequestError, TokenlineError

from .model import NONE_ALLOWED, NOT_NUMBERS, Draw, Pick

if TYPE_CHECKING:
    from torch import Tensor

    from tokenline.grammars.matcher import Matcher

Floats = NDArray[np.float32]  # [vocab]
Row = Floats | Pick  # a row of logits, or what the device made of it

LARGEST = 1e37  # scores are kept inside float32, with room to add and subtract them
LOWEST_LOGPROB = -9999.0  # stands for minus infinity, which JSON lacks
GROUP_TOKENS = 256
# Between two tokens' random numbers in the generator's cycle; the step of numpy's own `jumped`.
RANDOM_STRIDE = 0x9E3779B97F4A7C15F39CC0605CEDC835


class Sampler:
    """Picks one job's tokens, and holds what that takes: its counts, seed and grammar."""

    def __init__(self, job: Job, vocab_size: int, matcher: "Matcher | None" = None) -> None:
        self._options = options = job.sampling
        self.vocab_size = vocab_size
        self._prompt_length = len(job.prompt_ids)
        self._adapter = job.adapter
        self.matcher = matcher
        self._num_picked = 0
        self._end_ids = job.end_ids
        self._end_index = np.array([i for i in job.end_ids if i < vocab_size], dtype=np.intp)
        special_ids = matcher.special_ids if matcher else ()
        self._special_end_ids = [i for i in job.end_ids if i < vocab_size and i in special_ids]
        entropy = np.random.SeedSequence(None if options.seed is None else options.seed % 2**64)
        self._seed = int(entropy.generate_state(1, np.uint64)[0]) >> 1  # for a device
        self._bits = np.random.PCG64(entropy)
        self._first_state, self._random = self._bits.state, np.random.Generator(self._bits)
        self._bias_index = np.array(list(options.logit_bias), dtype=np.intp)
        self._bias = np.array(list(options.logit_bias.values())).clip(-LARGEST, LARGEST)
        self._seen: NDArray[np.bool_] | None = None  # [vocab], prompt and output
        if options.repetition_penalty != 1:
            self._seen = np.zeros(vocab_size, dtype=np.bool_)
            self._seen[list(job.prompt_ids)] = True
        self._counts: dict[int, int] = {}
        self._penalties: Floats | None = None
        if options.presence_penalty or options.frequency_penalty:
            self._penalties = np.zeros(vocab_size, dtype=np.float32)
        # Whether a token's scores depend on which tokens were picked before it.
        self.has_history = bool(matcher) or self._seen is not None or self._penalties is not None
        self._always_adjusts = self.has_history or bool(options.logit_bias)
        for token in job.output_ids:
            self._record(token)

    @property
    def needs_only_best(self) -> bool:
        """Whether the id of the largest logit is all that it needs of a row."""
        options = self._options
        reports = options.logprobs is not None or options.prompt_logprobs is not None
        return not (options.temperature or reports or self._always_adjusts or options.min_tokens)

    def fork(self, *, is_greedy: bool = False) -> "Sampler":
        """A copy for drafting. It has the same random numbers, so it tends to pick alike."""
        fork = copy.copy(self)
        fork.matcher, fork._seen = copy.copy(self.matcher), copy.copy(self._seen)
        fork._counts, fork._penalties = dict(self._counts), copy.copy(self._penalties)
        if is_greedy:
            fork._options = dataclasses.replace(self._options, temperature=0)
        return fork

    def pick(self, row: Row) -> int:
        """Pick the next token, or take the device's pick, and count it as written."""
        if isinstance(row, Pick):
            self._record(self._checked(row.token))
            return row.token
        return self._pick_from(self.adjust(row))

    def pick_with_confidence(self, logits: Floats) -> tuple[int, float]:
        """A pick, and its probability among the tokens that were allowed, at temperature 1."""
        scores = self.adjust(logits)
        token = self._pick_from(scores)
        weights = np.exp(scores - scores.max())
        return token, float(weights[token] / weights.sum())

    def draw(self, sequence_id: int, token_ids: Sequence[int], ahead: int = 0) -> Draw:
        """Ask a device for the next pick, or for the one after `ahead` drafted tokens."""
        assert not (ahead and self.has_history)
        index = self._num_picked + ahead
        too_early = index < self._options.min_tokens
        return Draw(
            sequence_id=sequence_id,
            options=self._options,
            vocab_size=self.vocab_size,
            seed=self._seed,
            index=index,
            token_ids=token_ids,
            prompt_length=self._prompt_length,
            allowed=self._allowed(self.matcher) if self.matcher else None,
            banned=self._end_index.tolist() if too_early and not self.matcher else (),
            num_top=self._options.logprobs,
        )

    def ends_with(self, token: int) -> bool:
        """Whether the token just picked is the last. With no end ids, a grammar's end serves."""
        if self.matcher and not self._end_index.size:
            return self.matcher.is_exhausted()
        return token in self._end_ids

    def logprobs(self, row: Row, token: int, num_top: int) -> Logprobs:
        if isinstance(row, Pick):
            self._checked(row.token)
            assert row.logprobs
            return row.logprobs
        logits = row[: self.vocab_size]
        best = float(logits.max())
        if not math.isfinite(best):
            raise _not_numbers(self._adapter)
        shift = best + math.log(np.exp(logits - best).sum())
        top = [(i, max(float(logits[i]) - shift, LOWEST_LOGPROB)) for i in _top(logits, num_top)]
        return Logprobs(max(float(logits[token]) - shift, LOWEST_LOGPROB), top)

    def adjust(self, logits: Floats) -> Floats:
        """The scores after bias, penalties and masks. `logits` is left as it is."""
        scores = logits[: self.vocab_size]
        too_early = self._num_picked < self._options.min_tokens
        if not (self._always_adjusts or too_early):
            return scores
        scores = scores.copy()
        scores[self._bias_index] += self._bias
        if self._seen is not None:
            seen = np.flatnonzero(self._seen)
            penalty = min(max(self._options.repetition_penalty, 1 / LARGEST), LARGEST)
            old = scores[seen].astype(np.float64)
            new = np.where(old < 0, old * penalty, old / penalty).clip(-LARGEST, LARGEST)
            scores[seen] = np.where(np.isfinite(old), new, old)
        if self._penalties is not None:
            scores -= self._penalties
        if self.matcher:
            scores[~self._allowed(self.matcher)] = -np.inf
        elif too_early:
            scores[self._end_index] = -np.inf
        return scores

    def _allowed(self, matcher: "Matcher") -> NDArray[np.bool_]:
        allowed = matcher.allowed(self.vocab_size)
        # A grammar can name a special end id. Any other would end the reply as part of a text.
        ends = [i for i in self._special_end_ids if allowed[i]]
        allowed[self._end_index] = False
        # `min_tokens` gives way where the grammar has nothing more to say.
        if not (self._num_picked < self._options.min_tokens and allowed.any()):
            allowed[self._end_index if matcher.is_complete() else ends] = True
        return allowed

    def _pick_from(self, scores: Floats) -> int:
        token = int(scores.argmax())  # a NaN wins
        best = float(scores[token])
        if not math.isfinite(best):
            self._checked(NONE_ALLOWED if best == -math.inf else NOT_NUMBERS)
        if self._options.temperature:
            self._bits.state = self._first_state
            self._bits.advance(self._num_picked * RANDOM_STRIDE % 2**128)
            weights = weigh(scores, best, self._options)
            token = _draw_within(self._options.top_p, weights, self._random)
        self._record(token)
        return token

    def _checked(self, token: int) -> int:
        if token == NONE_ALLOWED:
            raise BadRequestError("The request's options leave no token that may come next.")
        if token == NOT_NUMBERS:
            raise _not_numbers(self._adapter)
        return token

    def _record(self, token: int) -> None:
        self._num_picked += 1
        if self._seen is not None:
            self._seen[token] = True
        if self._penalties is not None:
            count = self._counts[token] = self._counts.get(token, 0) + 1
            penalty = self._options.presence_penalty + count * self._options.frequency_penalty
            self._penalties[token] = min(max(penalty, -LARGEST), LARGEST)
        if self.matcher and token not in self._end_ids:
            self.matcher.advance(token)


def weigh(scores: Floats, best: float, options: Sampling) -> Floats:
    """Each token's chance, up to a factor, after temperature, `min_p` and `top_k`."""
    weights = scores - np.float32(best)
    if options.temperature != 1:
        with np.errstate(over="ignore"):
            weights *= np.float32(min(max(1 / options.temperature, 1 / LARGEST), LARGEST))
    np.exp(weights, out=weights)  # the best token weighs 1
    if options.min_p:
        weights *= weights >= options.min_p
    if 0 < options.top_k < len(scores):
        weights *= scores >= np.partition(scores, -options.top_k)[-options.top_k]
    return weights


def _draw_within(top_p: float, weights: Floats, random: np.random.Generator) -> int:
    """Draw from the nucleus without sorting: after a token outside it, draw among heavier ones."""
    token = _draw(weights, random)
    if top_p < 1:
        nucleus = top_p * float(weights.sum())
        while float(weights[(heavier := weights > weights[token])].sum()) > nucleus:
            weights *= heavier
            token = _draw(weights, random)
    return token


def _draw(weights: Floats, random: np.random.Generator) -> int:
    """Draw a group of tokens, and then a token in it, each by the Gumbel-max trick.

    Each weight is divided by an exponential random number, and the largest result wins. Rounding
    in the logits then changes the winner only in a near tie, whereas it moves every boundary of a
    cumulative sum. Two levels need hundreds of random numbers, not one for each token.
    """
    groups = np.add.reduceat(weights, np.arange(0, len(weights), GROUP_TOKENS))
    times = random.standard_exponential(GROUP_TOKENS + len(groups)) + 1e-30
    first = int((groups / times[GROUP_TOKENS:]).argmax()) * GROUP_TOKENS
    members = weights[first : first + GROUP_TOKENS]
    return first + int((members / times[: len(members)]).argmax())


def _top(logits: Floats, count: int) -> list[int]:
    """The best ids, best first; of equals, the lowest, as a greedy pick takes."""
    count = min(count, len(logits))
    if not count:
        return []
    ids = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    return [int(i) for i in ids[np.argsort(-logits[ids], kind="stable")[:count]]]


def _not_numbers(adapter: str | None) -> TokenlineError:
    if adapter:
        message = "The adapter's weights overflow: the logits under it are not finite numbers."
        return AdapterError(message, param="adapter")
    return TokenlineError("The model's logits for this request are not finite numbers.")


def fetch_rows(logits: "Tensor", needs_only_best: Sequence[bool]) -> list[Row]:
    """Bring a step's logits from an accelerator, whole only for the rows that need it."""
    whole = [index for index, only_best in enumerate(needs_only_best) if not only_best]
    best = logits.max(dim=-1)
    ids = best.indices.where(best.values.isfinite(), NOT_NUMBERS).tolist()
    rows: list[Row] = [Pick(token) for token in ids]
    if whole:
        for index, row in zip(whole, logits[whole].cpu().numpy(), strict=True):
            rows[index] = row
    return rows
