"""The chat that a request continues: its stored items and its own, as a template's messages."""

from collections.abc import Iterable

from pydantic_core import from_json

from tokenline.api.body import Validation
from tokenline.api.fields.chat import CalledFunction
from tokenline.api.openai.envelope import Json
from tokenline.api.replies import dump
from tokenline.api.responses import ids
from tokenline.api.responses.input_items import (
    AdditionalTools,
    HostedItem,
    Input,
    ItemReference,
    MessageItem,
)
from tokenline.api.responses.store import ResponseStore, StoredResponse
from tokenline.api.responses.tools import CUSTOM_INPUT, Tool, flat_name, passed_over
from tokenline.api.turns import assistant_message, check_length, past_call
from tokenline.callers import Caller
from tokenline.errors import NotFoundError, shown
from tokenline.settings import Settings


class History:
    """The items that the model is to read, each as JSON, by id and in order.

    Its methods block for as long as the chat is long.
    """

    def __init__(self, response_id: str, previous: StoredResponse | None) -> None:
        self.items = dict(previous.items) if previous else {}
        self.size_bytes = previous.items_bytes if previous else 0
        self.ignored: list[str] = []
        self._response_id = response_id

    def extend(
        self, given: Input, store: ResponseStore, caller: Caller, settings: Settings
    ) -> None:
        """Add a request's `input`. With the stored items, it may be as large as a body."""
        items = [MessageItem(role="user", content=given)] if isinstance(given, str) else given
        stored_bytes = self.size_bytes
        for i, item in enumerate(items):
            if isinstance(item, HostedItem):
                self.ignored.append(f"input[{i}].{item.type}")
            elif isinstance(item, ItemReference):
                referred = _referred(item.id, f"input[{i}].id", store, caller)
                stored_bytes += len(referred)
                _check_stored_bytes(stored_bytes, settings)
                self._add(item.id, from_json(referred))
            else:
                self._add(item.id, item.stored() | {"status": "completed"})
            if isinstance(item, AdditionalTools):
                self.ignored += passed_over(item.tools, f"input[{i}].tools")
        _check_stored_bytes(stored_bytes, settings)

    def chat(self, instructions: str | None, settings: Settings) -> tuple[list[Json], list[Tool]]:
        """The messages, and the tools that items offer."""
        said, tools = [], []
        for item in map(from_json, self.items.values()):
            if item["type"] == "additional_tools":
                tools += AdditionalTools.parse(item).tools
            else:
                said.append(item)
        opening = [{"role": "system", "content": instructions}] if instructions else []
        messages = opening + _messages(said, Validation(settings))
        check_length(messages, settings, "input")
        return messages, tools

    def _add(self, item_id: str | None, item: Json) -> None:
        if not item_id or item_id in self.items:
            item_id = ids.item_id(self._response_id, item["type"], len(self.items))
        self.items[item_id] = dump(item | {"id": item_id}).encode()
        self.size_bytes += len(self.items[item_id])


def _check_stored_bytes(size: int, settings: Settings) -> None:
    settings.check("max_body_bytes", size, "the size of the stored items in the chat", "input")


def _referred(item_id: str, param: str, store: ResponseStore, caller: Caller) -> bytes:
    response = store.get(ids.response_of(item_id), caller)
    if response is None or item_id not in response.items:
        message = f"no stored response has the item {shown(item_id)}"
        raise NotFoundError(message, param=param, code="item_not_found")
    return response.items[item_id]


def _messages(items: Iterable[Json], validation: Validation) -> list[Json]:
    messages: list[Json] = []
    turn: list[Json] = []  # the items that the assistant wrote in one go

    def end_turn() -> None:
        if turn:
            messages.append(_assistant_message(turn, validation))
            turn.clear()

    for item in items:
        if "output" in item:
            end_turn()
            content = _text(item["output"])
            messages.append({"role": "tool", "content": content, "tool_call_id": item["call_id"]})
        elif item.get("role", "assistant") != "assistant":
            end_turn()
            messages.append({"role": item["role"], "content": _text(item["content"])})
        else:
            if turn and turn[-1]["type"] == item["type"] == "message":
                end_turn()
            turn.append(item)
    end_turn()
    return messages


def _assistant_message(items: list[Json], validation: Validation) -> Json:
    text = "".join(_text(item["content"]) for item in items if item["type"] == "message")
    calls = [_call(item, validation) for item in items if "call_id" in item]
    reasoning = "".join(
        _text(item["content"] or item["summary"]) for item in items if item["type"] == "reasoning"
    )
    return assistant_message(text, reasoning, calls)


def _call(item: Json, validation: Validation) -> Json:
    name = flat_name(item.get("namespace"), item["name"])
    given = {CUSTOM_INPUT: item["input"]} if "input" in item else item["arguments"]
    arguments = CalledFunction.parse({"name": name, "arguments": given}, validation).arguments
    return past_call(item["call_id"], name, arguments)


def _text(content: str | list[Json]) -> str:
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)
