"""The items of a reply while they are written, and the events that tell of each."""

from collections.abc import Iterator, Sequence
from io import StringIO
from itertools import islice
from typing import Any

from tokenline.api.openai.logprobs import token_logprob
from tokenline.api.replies import Json
from tokenline.api.responses.custom_input import CustomInput
from tokenline.api.responses.tools import Callee
from tokenline.events import TokenLogprob


class OutputItem:
    """An item of a reply, whose text grows. Its methods return events with no sequence number."""

    type: str
    events: str  # what the types of its delta and done events start with
    text_field = "text"  # of the done event

    def __init__(self, item_id: str, index: int) -> None:
        self.id = item_id
        self._index = index
        self._status = "in_progress"
        self._text = StringIO(newline="")

    def as_json(self, *, with_logprobs: bool = True) -> Json:
        return {"id": self.id, "type": self.type, "status": self._status}

    def open(self) -> list[Json]:
        return [self._item_event("added")]

    def write(self, text: str) -> list[Json]:
        self._text.write(text)
        return [self._event(f"{self.events}.delta", delta=text)] if text else []

    def close(self, status: str) -> list[Json]:
        self._status = status
        return [*self._closing_events(), self._item_event("done")]

    def _closing_events(self) -> list[Json]:
        return [self._event(f"{self.events}.done", **{self.text_field: self._text.getvalue()})]

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": kind, "item_id": self.id, "output_index": self._index, **fields}

    def _item_event(self, stage: str) -> Json:
        kind = f"response.output_item.{stage}"
        return {"type": kind, "output_index": self._index, "item": self.as_json()}


class _ItemWithPart(OutputItem):
    """Its text is the one part of its `content`."""

    _has_part = False

    def as_json(self, *, with_logprobs: bool = True) -> Json:
        content = [self._part(with_logprobs)] if self._has_part else []
        return super().as_json() | {"content": content}

    def open(self) -> list[Json]:
        events = super().open()
        self._has_part = True
        return [*events, self._event("response.content_part.added", part=self._part())]

    def _closing_events(self) -> list[Json]:
        part_done = self._event("response.content_part.done", part=self._part())
        return [*super()._closing_events(), part_done]

    def _event(self, kind: str, **fields: Any) -> Json:
        return super()._event(kind, content_index=0, **fields)

    def _part(self, with_logprobs: bool = True) -> Json:
        raise NotImplementedError


class OutputReasoning(_ItemWithPart):
    """The model's reasoning, in full. Nothing writes a summary of it."""

    type = "reasoning"
    events = "response.reasoning_text"

    def as_json(self, *, with_logprobs: bool = True) -> Json:
        return super().as_json() | {"summary": []}

    def _part(self, with_logprobs: bool = True) -> Json:
        return {"type": "reasoning_text", "text": self._text.getvalue()}


class OutputMessage(_ItemWithPart):
    """The text of the answer, with the logprobs of its tokens."""

    type = "message"
    events = "response.output_text"

    def __init__(self, item_id: str, index: int) -> None:
        super().__init__(item_id, index)
        self._logprobs: list[TokenLogprob] = []

    def as_json(self, *, with_logprobs: bool = True) -> Json:
        return super().as_json(with_logprobs=with_logprobs) | {"role": "assistant"}

    def write(self, text: str, logprobs: Sequence[TokenLogprob] = ()) -> list[Json]:
        self._logprobs += logprobs
        return [event | {"logprobs": map(token_logprob, logprobs)} for event in super().write(text)]

    def _closing_events(self) -> list[Json]:
        text_done, part_done = super()._closing_events()
        return [text_done | {"logprobs": self._all_logprobs()}, part_done]

    def _part(self, with_logprobs: bool = True) -> Json:
        part = {"type": "output_text", "text": self._text.getvalue(), "annotations": []}
        return part | {"logprobs": self._all_logprobs() if with_logprobs else []}

    def _all_logprobs(self) -> Iterator[Json]:
        """Those up to now, though more may arrive before they are written out."""
        return map(token_logprob, islice(self._logprobs, len(self._logprobs)))


class FunctionCall(OutputItem):
    """A call, whose text is its arguments."""

    type = "function_call"
    events = "response.function_call_arguments"
    text_field = "arguments"

    def __init__(self, item_id: str, index: int, call_id: str, callee: Callee) -> None:
        super().__init__(item_id, index)
        self.call_id = call_id
        self._callee = callee

    def as_json(self, *, with_logprobs: bool = True) -> Json:
        name, namespace = self._callee.name, self._callee.namespace
        call = {"call_id": self.call_id, "name": name, self.text_field: self._text.getvalue()}
        return super().as_json() | call | ({"namespace": namespace} if namespace else {})

    def _closing_events(self) -> list[Json]:
        # Versions 2.x of OpenAI's SDK require the name here.
        return [event | {"name": self._callee.name} for event in super()._closing_events()]


class CustomCall(FunctionCall):
    """A call of a custom tool. It is written as arguments, and shown as the text in them."""

    type = "custom_tool_call"
    events = "response.custom_tool_call_input"
    text_field = "input"

    def __init__(self, item_id: str, index: int, call_id: str, callee: Callee) -> None:
        super().__init__(item_id, index, call_id, callee)
        self._input = CustomInput()

    def write(self, text: str) -> list[Json]:
        return super().write(self._input.feed(text))

    def close(self, status: str) -> list[Json]:
        return [*super().write(self._input.finish()), *super().close(status)]
