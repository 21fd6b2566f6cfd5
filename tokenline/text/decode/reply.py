"""One choice's steps, turned into deltas: ids -> text -> reasoning and calls -> stop strings."""

import math
from collections.abc import Collection, Sequence

from tokenline.contract import Logprobs, Step
from tokenline.events import Delta, FinishReason, TokenLogprob, ToolCallDelta
from tokenline.request import Request
from tokenline.text.decode.declared import DeclaredParser
from tokenline.text.decode.detokenizer import Detokenizer
from tokenline.text.decode.parser import ReplyParser
from tokenline.text.decode.stops import StopFilter
from tokenline.text.formats.calls import join_calls
from tokenline.text.prompt import Prompt
from tokenline.text.vocabulary import Vocabulary


class Reply:
    """Once a delta has a finish reason, the reply is over and the job should be closed."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        detokenizer: Detokenizer,
        request: Request,
        prompt: Prompt,
        *,
        index: int,
        end_ids: Collection[int],
    ) -> None:
        self._vocabulary = vocabulary
        self._detokenizer = detokenizer
        self._prompt_ids = prompt.ids
        self._stops = StopFilter(prompt.stop_strings, include_stop=request.include_stop)
        declared = prompt.expected.response_template
        self._parser = (
            DeclaredParser(declared, prompt.expected) if declared else ReplyParser(prompt.expected)
        )
        self._request = request
        self._index = index
        self._end_ids = end_ids
        self._min_tokens = request.sampling.min_tokens
        self._num_tokens = 0
        self.num_reasoning_tokens = 0
        self.is_being_closed = False  # the ids that come now are ours, and count as no reasoning
        self._offset = 0
        self._text = self._reasoning = ""  # for the next delta
        self._calls: list[ToolCallDelta] = []

    @property
    def is_reasoning(self) -> bool:
        return self._parser.is_reasoning

    @property
    def is_at_break(self) -> bool:
        """The ids so far end neither inside a character nor inside what may be a tag."""
        return not (self._detokenizer.is_mid_character or self._parser.is_undecided)

    def push(self, step: Step) -> Delta:
        """The delta of a step. Ids after the one that ends the reply are left out."""
        reason: FinishReason | None = step.finish_reason
        ids = []
        for token_id in step.token_ids:
            ids.append(token_id)
            self._read(token_id)
            if self._is_over():
                reason = "stop"
                break
        logprobs = None
        if step.logprobs is not None:
            logprobs = list(map(self._entry, ids, step.logprobs))
        return self._delta(ids, reason, logprobs)

    def prompt_entries(self, scores: Sequence[Logprobs | None]) -> list[TokenLogprob]:
        """Slow for a long prompt. It changes nothing, so any thread may call it."""
        return list(map(self._entry, self._prompt_ids, scores))

    def cancel(self) -> Delta:
        """The last delta of a reply that is cut short, with the text that was held back."""
        return self._delta([], "cancelled")

    def _is_over(self) -> bool:
        return self._stops.stopped or self._parser.is_over

    def _read(self, token_id: int) -> None:
        self._num_tokens += 1
        if token_id in self._end_ids and not self._request.include_stop:
            return
        was_reasoning = self.is_reasoning and not (
            self.is_being_closed or token_id in self._end_ids
        )
        if token_id not in self._vocabulary.special_ids:
            self._parser.feed(self._detokenizer.push(token_id))
        elif not self._request.skip_special_tokens:
            self._parser.feed(self._detokenizer.flush() + self._vocabulary.piece(token_id).decode())
        elif token_id not in self._end_ids:
            self._parser.feed_special(self._vocabulary.piece(token_id).decode())
        self.num_reasoning_tokens += was_reasoning and self.is_reasoning
        self._collect()

    def _collect(self) -> None:
        """Stop strings see the answer's text alone: not the reasoning, and not the calls."""
        text, reasoning, calls = self._parser.drain()
        if calls:  # or what is held back would come after the call that it was written before
            self._text += self._stops.flush()
        self._text += self._stops.push(text, may_stop=self._num_tokens > self._min_tokens)
        self._reasoning += reasoning if self._request.include_reasoning else ""
        self._calls += calls

    def _finish(self, reason: FinishReason) -> FinishReason:
        if not self._is_over():
            self._parser.feed(self._detokenizer.flush())
            self._parser.finish(is_cut=reason != "stop")
            self._collect()
        self._text += self._stops.flush()
        if reason != "cancelled" and self._stops.stopped:
            reason = "stop"
        return "tool_calls" if reason == "stop" and self._parser.num_calls else reason

    def _delta(
        self,
        ids: Sequence[int],
        reason: FinishReason | None,
        logprobs: Sequence[TokenLogprob] | None = None,
    ) -> Delta:
        reason = reason and self._finish(reason)
        text, reasoning, calls = self._text, self._reasoning, join_calls(self._calls)
        self._text, self._reasoning, self._calls = "", "", []
        offset, self._offset = self._offset, self._offset + len(text)
        stop = self._stops.matched if reason in ("stop", "tool_calls") else None
        return Delta(self._index, offset, text, ids, reason, logprobs, reasoning, calls, None, stop)

    def _entry(self, token_id: int, logprobs: Logprobs | None) -> TokenLogprob:
        piece = self._vocabulary.piece
        if logprobs is None:
            return TokenLogprob(token_id, piece(token_id), math.nan)
        top = [TokenLogprob(other, piece(other), logprob) for other, logprob in logprobs.top]
        return TokenLogprob(token_id, piece(token_id), logprobs.logprob, top)
