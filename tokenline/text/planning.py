"""Works out what a chat's reply may hold, and what a grammar has to enforce in it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenline.errors import BadRequestError, shown
from tokenline.request import NamedTool, Request
from tokenline.text.constraint import Constraint, RequestSchema, Schema, plain_json_lark
from tokenline.text.decode.parser import Expected
from tokenline.text.formats import HARMONY, PLAIN_JSON, THINK_TAGS, is_markup
from tokenline.text.formats.reply_grammar import ReplyGrammar
from tokenline.text.prompt.template import THINKING_SWITCHES, ChatTemplate

Callables = Mapping[str, tuple[int, Mapping[str, Any]]]  # each tool's place and function, by name

_ADDS_PROPERTIES = {"$ref", "allOf", "anyOf", "oneOf", "if", "patternProperties", "minProperties"}


@dataclass(frozen=True)
class ReplyPlan:
    """How one request's replies are read, and what they are held to."""

    expected: Expected
    constraint: Constraint | None
    prompt_suffix: str = ""  # closes reasoning that the template opened and nobody wants
    ignored: Sequence[str] = ()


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
        self._think_closer = THINK_TAGS.get(self._think_tag or "", "")
        self._template_thinks = bool(in_template)
        self._response_template = (
            response_template if template.fit.takes_tools and not self._format else None
        )

    def plan(self, request: Request, prompt_text: str) -> ReplyPlan:
        tools = _callable_tools(request)
        must_call = request.tool_choice not in ("auto", "none")
        answer = None if must_call else answer_constraint(request)
        checks_all = must_call or answer is not None
        is_strict = any(function.get("strict") for _, function in tools.values())
        # We have no grammar for a declared format, and in any other the model would hardly call.
        can_be_strict = self._response_template is None
        is_narrowed = 0 < len(tools) < len(request.tools)
        is_enforced = checks_all or is_narrowed or (is_strict and can_be_strict)

        is_continued = bool(request.chat_template_kwargs.get("continue_final_message"))
        is_thinking, suffix = self._is_thinking(request, prompt_text), ""
        skips_reasoning = _skips_reasoning(request, is_json_alone=bool(answer and not tools))
        if skips_reasoning and is_thinking and not is_continued:
            is_thinking, suffix = False, f"{self._think_closer}\n\n"
        may_think = is_thinking or not (
            skips_reasoning or is_continued or self._rules_out_reasoning(prompt_text)
        )
        is_named = isinstance(request.tool_choice, NamedTool)
        expected = Expected(
            think_tag=self._think_tag if may_think or not is_enforced else None,
            is_thinking=is_thinking,
            is_continued=is_continued,
            tools={name: function.get("parameters") or {} for name, (_, function) in tools.items()},
            only_one_call=is_named or not request.parallel_tool_calls,
            call_format=self._format or (PLAIN_JSON if is_enforced else None),
            is_enforced=is_enforced,
            is_json=answer is not None,
            response_template=None if is_enforced else self._response_template,
        )
        if not is_enforced:
            return ReplyPlan(expected, None, suffix, ["tools.function.strict"] if is_strict else ())
        if not tools and not may_think and (self._format is not HARMONY or is_continued):
            return ReplyPlan(expected, answer, suffix)
        grammar = ReplyGrammar(
            call_format=self._format or PLAIN_JSON,
            tool_names=list(tools),
            several_calls=not expected.only_one_call,
            must_call=must_call,
            has_answer_schema=answer is not None,
            think_tag=expected.think_tag,
            is_thinking=is_thinking,
            tag_ids=self._tag_ids,
        )
        schemas = [_arguments_schema(*tool, checks_all=checks_all) for tool in tools.values()]
        schemas += answer.schemas if answer else ()
        constraint = Constraint(schemas, grammar.write_lark, is_plain_json=False)
        return ReplyPlan(expected, constraint, suffix)

    def _is_thinking(self, request: Request, prompt_text: str) -> bool:
        """Whether the prompt ends inside reasoning, opened by the template or by a prefill."""
        if not (tag := self._think_tag):
            return False
        before, prefill = prompt_text, ""
        if request.messages and request.chat_template_kwargs.get("continue_final_message"):
            prefill = (request.messages[-1].get("content") or "").strip()
            before = prompt_text.rstrip().removesuffix(prefill)
        turn = (tag if before.rstrip().endswith(tag) else "") + prefill
        return turn.rfind(tag) > turn.rfind(self._think_closer)

    def _rules_out_reasoning(self, prompt_text: str) -> bool:
        """Many models that never reason have the tokens for it, so the template decides."""
        return not self._template_thinks or prompt_text.rstrip().endswith(self._think_closer)


def _callable_tools(request: Request) -> Callables:
    choice, allowed = request.tool_choice, request.allowed_tools
    if choice == "none" or isinstance(choice, NamedTool):
        allowed = [choice.name] if isinstance(choice, NamedTool) else []
    names = None if allowed is None else set(allowed)
    functions = enumerate(tool["function"] for tool in request.tools)
    return {f["name"]: (place, f) for place, f in functions if names is None or f["name"] in names}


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
