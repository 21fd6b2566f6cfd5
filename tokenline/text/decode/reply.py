"""Turns one choice's steps into deltas: ids -> text -> reasoning and calls -> stop strings."""

import math
from collections.abc import Collection, Sequence

from tokenline.contract import Logprobs, Step
from tokenline.events import Delta, FinishReason, TokenLogprob, ToolCallDelta
from tokenline.request import Request
from tokenline.text.decode.detokenizer import Detokenizer
from tokenline.text.decode.parser import ReplyParser
from tokenline.text.decode.response_template import ResponseTemplateParser
from tokenline.text.decode.stops import StopFilter
from tokenline.text.formats.calls import join_calls
from tokenline.text.prompt import Prompt
from tokenline.text.vocabulary import TokenizerVocabulary


class ReplyDecoder:
    """Turns a runner's steps for one choice into its deltas.

    Once a delta has a finish reason, the reply is over and the job should be closed.
    """

    def __init__(
        self,
        vocabulary: TokenizerVocabulary,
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
        template = prompt.reply_spec.response_template
        self._parser = (
            ResponseTemplateParser(template, prompt.reply_spec)
            if template
            else ReplyParser(prompt.reply_spec)
        )
        self._request = request
        self._index = index
        self._end_ids = end_ids
        self._min_tokens = request.sampling.min_tokens
        self._num_tokens = 0
        self.num_reasoning_tokens = 0
        self.is_forced = False  # the next ids close the reasoning for the model, and do not count
        self._offset = 0
        self._text = self._reasoning = ""  # for the next delta
        self._calls: list[ToolCallDelta] = []

    @property
    def is_reasoning(self) -> bool:
        return self._parser.is_reasoning

    @property
    def is_at_boundary(self) -> bool:
        """Whether the ids so far end neither inside a character nor inside what may be a tag."""
        return not (self._detokenizer.is_mid_character or self._parser.is_undecided)

    def push(self, step: Step) -> Delta:
        """Return the delta of a step. Ids after the one that ends the reply are left out."""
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
            logprobs = list(map(self._token_logprob, ids, step.logprobs))
        return self._delta(ids, reason, logprobs)

    def prompt_logprobs(self, scores: Sequence[Logprobs | None]) -> list[TokenLogprob]:
        """Pair the prompt's tokens with their scores. It is slow, and any thread may call it."""
        return list(map(self._token_logprob, self._prompt_ids, scores))

    def cancel(self) -> Delta:
        """Return the last delta of a reply that is cut short, with the text that was held back."""
        return self._delta([], "cancelled")

    def _is_over(self) -> bool:
        return self._stops.stopped or self._parser.is_over

    def _read(self, token_id: int) -> None:
        self._num_tokens += 1
        if token_id in self._end_ids and not self._request.include_stop:
            return
        was_reasoning = self.is_reasoning and not (self.is_forced or token_id in self._end_ids)
        if token_id not in self._vocabulary.special_ids:
            self._parser.feed(self._detokenizer.push(token_id))
        elif not self._request.skip_special_tokens:
            self._parser.feed(self._detokenizer.flush() + self._vocabulary.piece(token_id).decode())
        elif token_id not in self._end_ids:
            self._parser.feed_special(self._vocabulary.piece(token_id).decode())
        if was_reasoning and self.is_reasoning:
            self.num_reasoning_tokens += 1
        self._collect()

    def _collect(self) -> None:
        """Drain the parser. Stop strings apply to the answer's text, not to reasoning or calls."""
        text, reasoning, calls = self._parser.drain()
        if calls:  # text that is held back was written before the call, so it goes first
            self._text += self._stops.flush()
        self._text += self._stops.push(text, may_stop=self._num_tokens > self._min_tokens)
        if self._request.include_reasoning:
            self._reasoning += reasoning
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
        if reason:
            reason = self._finish(reason)
        text, reasoning, calls = self._text, self._reasoning, join_calls(self._calls)
        self._text, self._reasoning, self._calls = "", "", []
        offset, self._offset = self._offset, self._offset + len(text)
        stop = self._stops.matched if reason in ("stop", "tool_calls") else None
        return Delta(
            index=self._index,
            offset=offset,
            text=text,
            token_ids=ids,
            finish_reason=reason,
            logprobs=logprobs,
            reasoning=reasoning,
            tool_calls=calls,
            stop_string=stop,
        )

    def _token_logprob(self, token_id: int, logprobs: Logprobs | None) -> TokenLogprob:
        piece = self._vocabulary.piece
        if logprobs is None:
            return TokenLogprob(token_id, piece(token_id), math.nan)
        top = [TokenLogprob(other, piece(other), logprob) for other, logprob in logprobs.top]
        return TokenLogprob(token_id, piece(token_id), logprobs.logprob, top)
