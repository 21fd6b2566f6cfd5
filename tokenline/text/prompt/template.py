"""Renders a chat with the model's template, so that nothing in it is silently lost."""

import functools
import inspect
import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jinja2

from tokenline.contract import PreparedImage
from tokenline.errors import BadRequestError, first_line, shown
from tokenline.request import Message, Request, Tool
from tokenline.text.formats import DEEPSEEK_V3, HARMONY, LFM2, harmony
from tokenline.text.formats.base import PromptedFormat
from tokenline.text.prompt import images, tool_history, tool_text, turns
from tokenline.text.prompt.fitting import TemplateFit
from tokenline.text.prompt.probe import ProbeChat

Source = str | Mapping[str, str]  # one template, or several by name

THINKING_SWITCHES = ("enable_thinking", "thinking")
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_THINK_END = "think>"  # of both tags
_MASKED_THINK_END = secrets.token_hex(16)
_QUESTION = {"role": "user", "content": "sample_question"}


@dataclass(frozen=True)
class RenderedChat:
    """The text that a template made of a chat."""

    text: str
    ignored: Sequence[str] = ()  # the fields that the template has no place for
    images: Sequence[PreparedImage] = ()  # in the order of their placeholders in `text`


@dataclass(frozen=True)
class _Fallback:
    """What is put in plain words, for a chat of a shape that the template's fit did not foresee."""

    history: bool = False
    tools: bool = False
    instructions: bool = False
    result_images: bool = False  # these are moved to a user's message


_FALLBACKS = (
    _Fallback(),
    _Fallback(history=True),
    _Fallback(tools=True),
    _Fallback(history=True, tools=True),
    _Fallback(history=True, tools=True, instructions=True),
)


class ChatTemplate:
    """A model's chat template, with what was learnt by trying it. Any thread may use it."""

    def __init__(self, tokenizer: Any, source: Source, added_tokens: Collection[str]) -> None:
        self._tokenizer = tokenizer
        self.source = source
        self.fit = TemplateFit(self._apply, self._hinted_format(added_tokens))

    def mentions(self, word: str) -> bool:
        sources = [self.source] if isinstance(self.source, str) else self.source.values()
        return any(word in source for source in sources)

    def check(self) -> None:
        """Raise if the template is broken. One may refuse the sample chat on purpose."""
        try:
            text = self._apply(self.fit.rewrite([_QUESTION]))
        except jinja2.TemplateError as error:
            if type(error) is not jinja2.TemplateError:
                raise
        else:
            if _QUESTION["content"] not in text.lower():
                raise ValueError("it leaves out the user's message")

    def render(self, request: Request) -> RenderedChat:
        """Render a chat in the first way that the template takes without losing any of it."""
        if not request.messages:
            raise BadRequestError("messages is empty", param="messages")
        options = self._options(request)
        messages, chat_images = images.with_stand_ins(request.messages)
        messages = tool_history.link_results([{"content": None, **m} for m in messages])
        num_past = len(messages) - bool(options.get("continue_final_message"))
        messages[:num_past] = map(_mask_think_tags, messages[:num_past])
        tools = self.fit.complete_tools([_with_defaults(tool) for tool in request.tools])
        probe = ProbeChat.like(messages, tools)
        refusal: Exception | None = None
        for fallback, ignored in self._attempts(request, probe, options):
            for moves_images in (False, True) if chat_images else (False,):
                try:
                    way = replace(fallback, result_images=moves_images)
                    chat = self._prepared(request, messages, tools, way)
                    text, placed = self._apply_with_images(*chat, options, chat_images)
                except Exception as error:  # a template is a program, and may fail in any way
                    refusal = refusal or error
                    continue
                return RenderedChat(text.replace(_MASKED_THINK_END, _THINK_END), ignored, placed)
        assert refusal
        message = f"the chat template refused the messages: {first_line(refusal)[:500]}"
        raise BadRequestError(message, param="messages") from refusal

    def _attempts(
        self, request: Request, probe: ProbeChat, options: Mapping[str, Any]
    ) -> Iterator[tuple[_Fallback, list[str]]]:
        """Yield each way to render the chat, with the fields that it leaves out.

        Those that lose only optional fields come first. The last is the chat as it is.
        """
        losses: list[list[str]] = []
        for fallback in _FALLBACKS:
            try:
                chat = self._prepared(request, probe.messages, probe.tools, fallback)
                missing = probe.missing_from(self._apply(*chat, options))
            except Exception:
                losses.append([])
                continue
            losses.append(list(dict.fromkeys(lost.param for lost in missing)))
            if all(lost.is_optional for lost in missing):
                yield fallback, losses[-1]
        yield _FALLBACKS[0], losses[0]

    def _prepared(
        self,
        request: Request,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        fallback: _Fallback,
    ) -> tuple[Sequence[Message], Sequence[Tool]]:
        fit, carrier = self.fit, []
        if fallback.result_images:
            messages = images.result_images_as_user(messages)
        if tools and (fallback.tools or not fit.takes_tools):
            if fit.takes_tools_in_message and not fallback.tools:
                carrier = [{"role": "system", "content": "", "tools": tools}]
            else:
                text = tool_text.describe_tools(replace(request, tools=tools), fit.text_format)
                messages = turns.with_instructions(messages, text)
            tools = ()
        if fallback.history or not fit.takes_results:
            messages = tool_text.history_as_text(fit.text_format, messages, request.json_schema)
        if fallback.history:
            messages = turns.later_instructions_as_user(messages)
            if fallback.instructions:
                messages = turns.instructions_as_user(messages)
            messages = turns.merge_same_roles(turns.user_speaks_first(messages))
        return [*carrier, *fit.rewrite(messages)], tools

    def _options(self, request: Request) -> dict[str, Any]:
        if reserved := _reserved_names() & request.chat_template_kwargs.keys():
            message = f"chat_template_kwargs cannot set {shown(min(reserved))}"
            raise BadRequestError(message, param="chat_template_kwargs")
        options: dict[str, Any] = {}
        if (is_on := request.wants_reasoning) is not None:
            if request.chat_template_kwargs.keys().isdisjoint(THINKING_SWITCHES):
                options = dict.fromkeys(THINKING_SWITCHES, is_on)
            effort = (request.reasoning_effort or self._effort_for_on) if is_on else "none"
            if effort and (nearest := self._nearest_effort(effort)):
                options["reasoning_effort"] = nearest
        options |= request.chat_template_kwargs
        options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
        return options

    @functools.cached_property
    def _effort_for_on(self) -> str | None:
        """The effort that turns thinking on, for a template with no switch; otherwise None."""
        chat = self.fit.rewrite([_QUESTION])
        try:
            on, off = (
                self._apply(chat, (), dict.fromkeys(THINKING_SWITCHES, is_on))
                for is_on in (True, False)
            )
        except Exception:
            return None
        return "medium" if on == off else None

    def _nearest_effort(self, effort: str) -> str | None:
        """Return the closest effort that the template takes, which is "none" only on request."""
        if effort in self._efforts or effort not in ("none", *_EFFORTS):
            return effort
        wanted = -1 if effort == "none" else _EFFORTS.index(effort)
        taken = [e for e in reversed(_EFFORTS) if e in self._efforts]
        return min(taken, key=lambda e: abs(_EFFORTS.index(e) - wanted), default=None)

    @functools.cached_property
    def _efforts(self) -> Sequence[str]:
        """The efforts that the template takes, found out when a request first names one."""
        if self.fit.call_format is HARMONY:
            return harmony.EFFORTS
        return [effort for effort in ("none", *_EFFORTS) if self._takes(reasoning_effort=effort)]

    def _hinted_format(self, tokens: Collection[str]) -> PromptedFormat | None:
        """Guess the call format from the tokens, for templates that render no calls themselves."""
        if LFM2.openers[0] in tokens and self.mentions("tools"):
            return LFM2
        opener = DEEPSEEK_V3.openers[0]
        return DEEPSEEK_V3 if opener in tokens and self.mentions(opener) else None

    def _takes(self, **options: Any) -> bool:
        try:
            self._apply(self.fit.rewrite([_QUESTION]), (), options)
        except Exception:
            return False
        return True

    def _apply_with_images(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        options: Mapping[str, Any],
        chat_images: Sequence[PreparedImage],
    ) -> tuple[str, list[PreparedImage]]:
        """Run the template. Also returns the images in the text's order, which rewrites change."""
        if not chat_images:
            return self._apply(messages, tools, options), []
        messages, numbers = images.with_image_parts(messages)
        text = self._apply(messages, tools, options)
        if text.count(chat_images[0].placeholder) < len(chat_images):
            raise ValueError("it has no place for an image")
        return text, [chat_images[number] for number in numbers]

    def _apply(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        options: Mapping[str, Any] | None = None,
    ) -> str:
        source = self.source
        if not isinstance(source, str):
            source = source["tool_use" if tools and "tool_use" in source else "default"]
        text: str = self._tokenizer.apply_chat_template(
            [dict(message) for message in messages],
            tools=list(tools) or None,
            chat_template=source,
            tokenize=False,
            **(options or {}),
        )
        return text


def _mask_think_tags(message: Message) -> Message:
    """Mask think tags that a past reply only mentions, since templates would cut it there."""
    content = message["content"] or ""
    if message["role"] != "assistant" or content.lstrip().startswith("<think>") or not content:
        return message
    return {**message, "content": content.replace(_THINK_END, _MASKED_THINK_END)}


def _with_defaults(tool: Tool) -> Tool:
    """Add the two keys that a request may leave out, and that templates assume."""
    function = dict(tool["function"])
    function.setdefault("description", "")
    function.setdefault("parameters", {"type": "object", "properties": {}})
    return {**tool, "function": function}


@functools.cache
def _reserved_names() -> set[str]:
    from transformers import PreTrainedTokenizerBase

    return {
        *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
        *PreTrainedTokenizerBase.SPECIAL_TOKENS_ATTRIBUTES,
        *("messages", "conversations", "raise_exception", "strftime_now"),
        *("namespace", "range", "dict"),
    } - {"documents", "kwargs", "add_generation_prompt", "continue_final_message"}
