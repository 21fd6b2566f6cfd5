"""Works out what a chat's reply may hold, and what a grammar has to enforce in it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tokenline.errors import BadRequestError, shown
from tokenline.request import NamedTool, Request
from tokenline.text.constraint import Constraint, RequestSchema, Schema, plain_json_lark
from tokenline.text.decode.parser import Expected
from tokenline.text.formats import HARMONY, PLAIN_JSON, THINK_TAGS, is_markup
from tokenline.text.formats.reply_grammar import ReplyGrammar
from tokenline.text.prompt.template import THINKING_SWITCHES, ChatTemplate

_ADDS_PROPERTIES = {"$ref", "allOf", "anyOf", "oneOf", "if", "patternProperties", "minProperties"}


@dataclass(frozen=True)
class ReplyPlan:
    expected: Expected
    constraint: Constraint | None
    prompt_suffix: str  # closes reasoning that the template opened and the request does not want


def answer_constraint(request: Request) -> Constraint | None:
    """For a reply that is nothing but the JSON of `response_format`."""
    if request.json_schema is None:
        return None
    schema = RequestSchema("response_format", request.json_schema, request.strict_schema)
    return Constraint([schema], plain_json_lark, is_plain_json=True)


class ReplyPlanner:
    """Knows how one model, under one template, writes its reasoning and its calls."""

    def __init__(
        self,
        template: ChatTemplate,
        added_ids: Mapping[str, int],
        response_template: Mapping[str, Any] | None,
    ) -> None:
        self._format = template.fit.call_format
        self._tag_ids = {tag: token_id for tag, token_id in added_ids.items() if is_markup(tag)}
        in_template = [
            tag
            for tag, closer in THINK_TAGS.items()
            if template.mentions(closer) or template.mentions(tag)
        ]
        in_tokens = [tag for tag, closer in THINK_TAGS.items() if {tag, closer} & {*added_ids}]
        self._think_tag = next(iter(in_template + in_tokens), None)
        self._template_thinks = bool(in_template)
        self._response_template = (
            response_template if template.fit.takes_tools and not self._format else None
        )

    def plan(self, request: Request, prompt_text: str, end_ids: Collection[int]) -> ReplyPlan:
        tools = _callable_tools(request)
        must_call = request.tool_choice not in ("auto", "none")
        answer = None if must_call else answer_constraint(request)
        checks_all = must_call or answer is not None
        is_enforced = checks_all or _restricts_calls(request, tools)
        expected = Expected(
            think_tag=self._think_tag,
            is_thinking=self._is_thinking(request, prompt_text),
            is_continued=bool(request.chat_template_kwargs.get("continue_final_message")),
            tools={name: function.get("parameters") or {} for name, (_, function) in tools.items()},
            only_one_call=isinstance(request.tool_choice, NamedTool)
            or not request.parallel_tool_calls,
            call_format=self._format or (PLAIN_JSON if is_enforced else None),
            is_enforced=is_enforced,
            is_json=answer is not None,
        )
        suffix = ""
        if _skips_reasoning(request, is_json_alone=expected.is_json and not tools):
            if expected.is_thinking and not expected.is_continued:
                suffix = f"{THINK_TAGS[self._think_tag or '']}\n\n"
                expected = replace(expected, is_thinking=False)
            may_think = expected.is_thinking
        else:
            may_think = expected.is_thinking or self._may_open_reasoning(expected, prompt_text)
        if not is_enforced:
            if declared := self._response_template:
                expected = replace(expected, response_template=declared)
            return ReplyPlan(expected, None, suffix)

        expected = replace(expected, think_tag=self._think_tag if may_think else None)
        if not tools and not may_think and (self._format is not HARMONY or expected.is_continued):
            return ReplyPlan(expected, answer, suffix)
        grammar = ReplyGrammar(
            call_format=self._format or PLAIN_JSON,
            tool_names=list(tools),
            several_calls=not expected.only_one_call,
            must_call=must_call,
            has_answer_schema=answer is not None,
            think_tag=expected.think_tag,
            is_thinking=expected.is_thinking,
            tag_ids=self._tag_ids,
            end_ids=sorted(end_ids),
        )
        schemas = [_arguments_schema(*tool, checks_all=checks_all) for tool in tools.values()]
        schemas += answer.schemas if answer else ()
        return ReplyPlan(expected, Constraint(schemas, grammar.write_lark, False), suffix)

    def _is_thinking(self, request: Request, prompt_text: str) -> bool:
        """Whether the prompt ends inside reasoning, opened by the template or by a prefill."""
        if not (tag := self._think_tag):
            return False
        before, prefill = prompt_text, ""
        if request.messages and request.chat_template_kwargs.get("continue_final_message"):
            prefill = (request.messages[-1].get("content") or "").strip()
            before = prompt_text.rstrip().removesuffix(prefill)
        turn = (tag if before.rstrip().endswith(tag) else "") + prefill
        return turn.rfind(tag) > turn.rfind(THINK_TAGS[tag])

    def _may_open_reasoning(self, expected: Expected, prompt_text: str) -> bool:
        """Many models that never reason have the tokens for it, so the template decides."""
        if not self._template_thinks or expected.is_continued:
            return False
        return not prompt_text.rstrip().endswith(THINK_TAGS[self._think_tag or ""])


def _callable_tools(request: Request) -> dict[str, tuple[int, Mapping[str, Any]]]:
    """The place and the function of each tool that the reply may call, by name."""
    choice, allowed = request.tool_choice, request.allowed_tools
    if choice == "none" or isinstance(choice, NamedTool):
        allowed = [choice.name] if isinstance(choice, NamedTool) else []
    names = None if allowed is None else set(allowed)
    functions = enumerate(tool["function"] for tool in request.tools)
    return {f["name"]: (place, f) for place, f in functions if names is None or f["name"] in names}


def _restricts_calls(request: Request, tools: Mapping[str, tuple[int, Mapping[str, Any]]]) -> bool:
    is_strict = any(function.get("strict") for _, function in tools.values())
    return is_strict or 0 < len(tools) < len(request.tools)


def _skips_reasoning(request: Request, *, is_json_alone: bool) -> bool:
    """A caller who only wants JSON has set `max_tokens` for that, unless they ask for reasoning."""
    switches = [request.chat_template_kwargs.get(name) for name in THINKING_SWITCHES]
    if any(switches):
        return False
    return request.reasoning_effort == "none" or (is_json_alone and not request.reasoning_effort)


def _arguments_schema(
    place: int, function: Mapping[str, Any], *, checks_all: bool
) -> RequestSchema:
    """An object; and where the tool lists its parameters, with no others invented."""
    param, is_strict = f"tools[{place}].function.parameters", bool(function.get("strict"))
    if not (is_strict or checks_all):
        return RequestSchema(param, {"type": "object"}, strict=False)
    parameters: Schema = function.get("parameters") or {"properties": {}}
    if parameters.get("type", "object") != "object":
        message = f"the parameters of tool {shown(function['name'])} must have the type 'object'"
        raise BadRequestError(message, param="tools")
    schema = {"type": "object", **parameters}
    listed, required = schema.get("properties"), schema.get("required", [])
    if (
        isinstance(listed, Mapping)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in listed for key in required)
        and not _ADDS_PROPERTIES & schema.keys()
    ):
        schema.setdefault("additionalProperties", False)
    return RequestSchema(param, schema, is_strict)
