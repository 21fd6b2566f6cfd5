"""The chat that a request continues: its stored items and its own, as a template's messages."""

from collections.abc import Iterable, Iterator, Mapping

from pydantic_core import from_json

from tokenline.api.body import Validation
from tokenline.api.fields.chat import CalledFunction
from tokenline.api.guards.image_data import size_without_images
from tokenline.api.replies import Json, dump
from tokenline.api.responses import ids
from tokenline.api.responses.input_items import (
    AdditionalTools,
    HostedItem,
    Input,
    ItemReference,
    MessageItem,
)
from tokenline.api.responses.store import ResponseStore, StoredResponse
from tokenline.api.responses.tools import CUSTOM_INPUT, Tool, flat_name, ignored_tool_fields
from tokenline.api.turns import assistant_message, check_length, past_call
from tokenline.callers import Caller
from tokenline.errors import NotFoundError, shown
from tokenline.request import ImageUrl, Part, joined_content
from tokenline.settings import Settings


class History:
    """The items that the model is to read, each as JSON, by id and in order.

    Its methods block for as long as the chat is long.
    """

    def __init__(
        self, response_id: str, previous: StoredResponse | None, *, reads_images: bool
    ) -> None:
        self.items = dict(previous.items) if previous else {}
        self.size_bytes = previous.items_bytes if previous else 0
        self.ignored: list[str] = []
        self._response_id = response_id
        self._reads_images = reads_images
        self._paths: dict[str, str] = {}  # by id, where the request's own items stand in its body

    def extend(
        self, given: Input, store: ResponseStore, caller: Caller, settings: Settings
    ) -> None:
        """Add a request's `input`. With the stored items, it may be as large as a body."""
        items = [MessageItem(role="user", content=given)] if isinstance(given, str) else given
        stored_size = _StoredSize(settings)
        for stored in self.items.values():
            stored_size.add(stored)
        for i, item in enumerate(items):
            if isinstance(item, HostedItem):
                self.ignored.append(f"input[{i}].{item.type}")
            elif isinstance(item, ItemReference):
                referred = _referred(item.id, f"input[{i}].id", store, caller)
                stored_size.add(referred)
                self._add(item.id, from_json(referred), f"input[{i}]")
            else:
                self._add(item.id, item.stored() | {"status": "completed"}, f"input[{i}]")
            if isinstance(item, AdditionalTools):
                self.ignored += ignored_tool_fields(item.tools, f"input[{i}].tools")

    def chat(self, instructions: str | None, settings: Settings) -> tuple[list[Json], list[Tool]]:
        """The messages, and the tools that items offer."""
        chat_items, tools = [], []
        for item in map(from_json, self.items.values()):
            if item["type"] == "additional_tools":
                tools += AdditionalTools.parse(item).tools
            else:
                chat_items.append(item)
        opening = [{"role": "system", "content": instructions}] if instructions else []
        messages = opening + _messages(chat_items, self._paths, Validation(settings))
        check_length(messages, settings, "input")
        return messages, tools

    def _add(self, item_id: str | None, item: Json, path: str) -> None:
        if not item_id or item_id in self.items:
            item_id = ids.item_id(self._response_id, item["type"], len(self.items))
        self._paths[item_id] = path
        if not self._reads_images:  # or an agent's screenshots would fill the store, unread
            for part in _image_parts(item):
                part["image_url"] = ""
        self.items[item_id] = dump(item | {"id": item_id}).encode()
        self.size_bytes += len(self.items[item_id])


class _StoredSize:
    """Holds the stored items that a request brings into its chat to the limits of a body."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._text_bytes = self._base64_bytes = 0

    def add(self, item: bytes) -> None:
        text_bytes = size_without_images(item, len(item))
        self._text_bytes += text_bytes
        self._base64_bytes += len(item) - text_bytes
        what = "the size of the stored {} in the chat"
        check = self._settings.check
        check("max_body_bytes", self._text_bytes, what.format("items"), "input")
        check("max_image_bytes", self._base64_bytes * 3 // 4, what.format("images"), "input")


def _image_parts(item: Json) -> Iterator[Json]:
    parts = item.get("output") or item.get("content")
    if isinstance(parts, list):
        yield from (part for part in parts if part["type"] == "input_image")


def _referred(item_id: str, param: str, store: ResponseStore, caller: Caller) -> bytes:
    response = store.get(ids.response_of(item_id), caller)
    if response is None or item_id not in response.items:
        message = f"no stored response has the item {shown(item_id)}"
        raise NotFoundError(message, param=param, code="item_not_found")
    return response.items[item_id]


def _messages(
    items: Iterable[Json], paths: Mapping[str, str], validation: Validation
) -> list[Json]:
    messages: list[Json] = []
    turn: list[Json] = []  # the items that the assistant wrote in one go

    def end_turn() -> None:
        if turn:
            messages.append(_assistant_message(turn, validation))
            turn.clear()

    for item in items:
        path = paths.get(item["id"], "previous_response_id")
        if "output" in item:
            end_turn()
            content = _content(item["output"], f"{path}.output")
            messages.append({"role": "tool", "content": content, "tool_call_id": item["call_id"]})
        elif item.get("role", "assistant") != "assistant":
            end_turn()
            content = _content(item["content"], f"{path}.content")
            messages.append({"role": item["role"], "content": content})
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


def _content(parts: str | list[Json], path: str) -> str | list[Part]:
    if isinstance(parts, str):
        return parts
    return joined_content(
        part["text"] if "text" in part else ImageUrl(part["image_url"], f"{path}[{i}].image_url")
        for i, part in enumerate(parts)
    )


def _text(parts: list[Json]) -> str:
    return "\n".join(part["text"] for part in parts)
