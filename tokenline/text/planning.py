"""Works out what a chat's reply may hold, and what a grammar has to enforce in it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tokenline.request import NamedTool, Request, parts_of
from tokenline.text.constraint import Constraint
from tokenline.text.decode.parser import ReplySpec
from tokenline.text.decode.response_template import reasoning_closer
from tokenline.text.formats import HARMONY, PLAIN_JSON, THINK_TAGS, harmony, is_markup
from tokenline.text.formats.reply_grammar import ReplyGrammar
from tokenline.text.prompt.template import THINKING_SWITCHES, ChatTemplate
from tokenline.text.request_schemas import (
    answer_constraint,
    arguments_schema,
    callable_tools,
    calls_as_json_constraint,
)


@dataclass(frozen=True)
class ReplyPlan:
    """How one request's replies are read, and what they are held to."""

    reply_spec: ReplySpec
    constraint: Constraint | None
    prompt_suffix: str = ""  # closes reasoning that the template opened and nobody wants
    ignored: Sequence[str] = ()
    after_reasoning: Constraint | None = None  # what is left of `constraint` once that is closed


class ReplyPlanner:
    """Makes a `ReplyPlan` for each chat, from how the model writes its reasoning and its calls."""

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

    def plan(self, request: Request, prompt_text: str, *, runs_lark: bool) -> ReplyPlan:
        """Plan a reply. Unless the runner `runs_lark`, a grammar can allow only one JSON value."""
        tools = callable_tools(request)
        must_call = request.tool_choice not in ("auto", "none")
        answer = None if must_call else answer_constraint(request)
        has_no_text = must_call or answer is not None
        is_strict = any(function.get("strict") for _, function in tools.values())
        # We have no grammar for a response template, and the model hardly calls in other formats.
        can_be_strict = runs_lark and self._response_template is None
        is_narrowed = 0 < len(tools) < len(request.tools)
        is_enforced = has_no_text or is_narrowed or (is_strict and can_be_strict)
        is_one_value = has_no_text and not runs_lark
        pattern = answer.pattern if answer else None

        skips_reasoning = is_one_value or _skips_reasoning(request, bool(answer and not tools))
        spec, suffix = self._reasoning(request, prompt_text, skips_reasoning, is_enforced)
        is_named = isinstance(request.tool_choice, NamedTool)
        spec = replace(
            spec,
            tools={name: function.get("parameters") or {} for name, (_, function) in tools.items()},
            only_one_call=is_named or not request.parallel_tool_calls,
            is_verbatim=answer is not None,
        )
        if not is_enforced:
            response_template = self._response_template
            spec = replace(spec, call_format=self._format, response_template=response_template)
            return ReplyPlan(spec, None, suffix, ["tools.function.strict"] if is_strict else ())
        needs_header = self._format is HARMONY and runs_lark and not spec.is_continued
        if not (tools or spec.think_tag or needs_header) or (pattern and not runs_lark):
            return ReplyPlan(spec, answer, suffix)  # such a runner refuses the pattern

        schemas = [arguments_schema(*tool, checks_all=has_no_text) for tool in tools.values()]
        schemas += answer.schemas if answer else ()
        several = not spec.only_one_call
        if is_one_value and tools:
            constraint = calls_as_json_constraint(list(tools), schemas, several=several)
            return ReplyPlan(spec, constraint, suffix)
        grammar = ReplyGrammar(
            call_format=self._format or PLAIN_JSON,
            tool_names=list(tools),
            several_calls=several,
            must_call=must_call,
            has_answer_schema=bool(answer and answer.schemas),
            think_tag=spec.think_tag,
            is_thinking=spec.is_thinking,
            tag_ids=self._tag_ids,
        )
        whole = Constraint(schemas, grammar.write_lark, is_plain_json=False, pattern=pattern)
        rest = replace(whole, write_lark=replace(grammar, has_reasoned=True).write_lark)
        spec = replace(spec, call_format=grammar.call_format, is_enforced=True)
        return ReplyPlan(spec, whole, suffix, after_reasoning=rest)

    def closings(self, spec: ReplySpec) -> tuple[str, str] | None:
        """Return the text that closes reasoning, and one that also leaves no way back into it."""
        if spec.call_format is HARMONY:
            closing = harmony.END + harmony.NEXT_MESSAGE
            to_answer = closing if spec.is_enforced else closing + harmony.ANSWER_HEADER
            return closing if spec.tools else to_answer, to_answer
        closer = THINK_TAGS.get(spec.think_tag or "")
        if spec.response_template:
            closer = reasoning_closer(spec.response_template) or closer
        if closer == "</think>":  # these models set it off by line ends
            closer = f"\n{closer}\n\n"
        return (closer, closer) if closer else None

    def _reasoning(
        self, request: Request, prompt_text: str, skips_reasoning: bool, is_enforced: bool
    ) -> tuple[ReplySpec, str]:
        """Return a spec that says whether the reply may reason, and a suffix for the prompt."""
        is_continued = bool(request.chat_template_kwargs.get("continue_final_message"))
        is_thinking, suffix = self._is_thinking(request, prompt_text), ""
        if skips_reasoning and is_thinking and not is_continued:
            is_thinking, suffix = False, f"{self._think_closer}\n\n"
        is_ruled_out = skips_reasoning or is_continued or self._rules_out_reasoning(prompt_text)
        tag = None if is_enforced and is_ruled_out and not is_thinking else self._think_tag
        return ReplySpec(think_tag=tag, is_thinking=is_thinking, is_continued=is_continued), suffix

    def _is_thinking(self, request: Request, prompt_text: str) -> bool:
        """Whether the prompt ends inside reasoning, opened by the template or by a prefill."""
        if not (tag := self._think_tag):
            return False
        continued = request.chat_template_kwargs.get("continue_final_message")
        if continued == "reasoning_content":  # transformers takes the name of a field too
            return True
        before, prefill = prompt_text, ""
        if request.messages and continued:
            prefill = "".join(parts_of(request.messages[-1:], str)[-1:]).strip()
            before = prompt_text.rstrip().removesuffix(prefill)
        turn = (tag if before.rstrip().endswith(tag) else "") + prefill
        return turn.rfind(tag) > turn.rfind(self._think_closer)

    def _rules_out_reasoning(self, prompt_text: str) -> bool:
        """Return whether the template has no reasoning, or has closed it. Tokens prove nothing."""
        return not self._template_thinks or prompt_text.rstrip().endswith(self._think_closer)


def reasoning_budget(request: Request) -> int | None:
    """Return the most tokens of reasoning. Off is 0, since not every model obeys a switch."""
    if request.wants_reasoning is False and not _is_switched_on(request):
        return 0
    return request.reasoning_budget


def _skips_reasoning(request: Request, is_answer_alone: bool) -> bool:
    """Return whether the reply should not reason.

    A caller who wants only JSON has set `max_tokens` for that, so by default it gets no reasoning.
    """
    if _is_switched_on(request):
        return False
    return is_answer_alone if request.wants_reasoning is None else not request.wants_reasoning


def _is_switched_on(request: Request) -> bool:
    return any(request.chat_template_kwargs.get(name) for name in THINKING_SWITCHES)
