"""The tools of a request, as the plain functions that chat templates know.

A tool in a namespace becomes `namespace__name`, and a custom tool a function of one string.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field

from tokenline.api.body import Body
from tokenline.api.chat_fields import FunctionName
from tokenline.api.responses.input_items import Json
from tokenline.api.responses.unions import by_type, marked, tag
from tokenline.request import NamedTool

CUSTOM_INPUT = "input"  # the one parameter of a custom tool's function


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


class FunctionTool(Body):
    accepted = ("defer_loading", "output_schema")  # with no tool search, all are offered at once

    type: Literal["function"] = "function"
    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def function(self) -> Json:
        return self.model_dump(exclude={"type"}, exclude_none=True)

    def echoed(self) -> Json:
        return self.model_dump()


class CustomFormat(Body):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class CustomTool(Body):
    accepted = ("defer_loading",)

    type: Literal["custom"]
    name: FunctionName
    description: str | None = None
    format: CustomFormat = CustomFormat(type="text")

    def function(self) -> Json:
        text = {"type": "string"}
        if self.format.type == "grammar":
            text["description"] = (
                f"Follows this {self.format.syntax} grammar:\n{self.format.definition}"
            )
        return self.model_dump(include={"name", "description"}, exclude_none=True) | {
            "parameters": {
                "type": "object",
                "properties": {CUSTOM_INPUT: text},
                "required": [CUSTOM_INPUT],
                "additionalProperties": False,
            }
        }

    def echoed(self) -> Json:
        has_grammar = self.format.type == "grammar"
        return self.model_dump(exclude=None if has_grammar else {"format"}, exclude_none=True)


class Namespace(Body):
    type: Literal["namespace"]
    name: FunctionName
    description: str = ""
    tools: Annotated[
        list[
            Annotated[
                Annotated[FunctionTool, tag("function")] | Annotated[CustomTool, tag("custom")],
                by_type("a function or a custom tool", default="function"),
            ]
        ],
        Field(fail_fast=True),
    ]

    def echoed(self) -> Json:
        return self.model_dump(exclude={"tools"}) | {"tools": [t.echoed() for t in self.tools]}


class HostedTool(Body):
    """A tool that OpenAI defines, such as web search. It is left out."""

    type: str

    def _unknown_paths(self, data: Json) -> Any:
        return ()  # the whole tool is named instead


def _kind(tool: Any) -> str:
    if not isinstance(tool, dict):
        return ""
    kind = tool.get("type") or "function"
    return marked(kind if kind in ("function", "custom", "namespace") else "hosted")


Tool = Annotated[
    Annotated[FunctionTool, tag("function")]
    | Annotated[CustomTool, tag("custom")]
    | Annotated[Namespace, tag("namespace")]
    | Annotated[HostedTool, tag("hosted")],
    Discriminator(_kind, custom_error_type="wrong_kind", custom_error_message="should be a tool"),
]


class ChosenTool(Body):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class AllowedTool(Body):
    accepted = ("server_label",)

    type: str
    name: str | None = None
    namespace: str | None = None


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[AllowedTool], Field(fail_fast=True)]


ToolChoice = Annotated[
    Annotated[Literal["auto", "none", "required"], tag("string")]
    | Annotated[ChosenTool, tag("function")]
    | Annotated[ChosenTool, tag("custom")]
    | Annotated[AllowedTools, tag("allowed_tools")],
    by_type("auto, none, required, or of the type function, custom or allowed_tools"),
]


@dataclass(frozen=True)
class Callee:
    """The tool behind a function, by the names that the client gave it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class Toolbox:
    """The functions that the model is offered, and the way back from a call to its tool."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self.functions: list[Json] = []
        self.ignored: list[str] = []
        self.echoed = [tool.echoed() for tool in tools if not isinstance(tool, HostedTool)]
        self._callees: dict[str, Callee] = {}
        for i, tool in enumerate(tools):
            if isinstance(tool, HostedTool):
                self.ignored.append(f"tools[{i}].{tool.type}")
            elif isinstance(tool, Namespace):
                for j, member in enumerate(tool.tools):
                    # What the namespace says of itself is told once, with its first tool.
                    preface = "" if j else tool.description
                    self._add(member, f"tools[{i}].tools[{j}]", tool.name, preface)
            else:
                self._add(tool, f"tools[{i}]")

    def callee(self, function_name: str) -> Callee:
        """A model may call a function that it was not offered; the client can tell it so."""
        return self._callees.get(function_name) or Callee(function_name)

    def choice_fields(self, choice: ToolChoice) -> Json:
        """As arguments for `build_request`."""
        if isinstance(choice, AllowedTools):
            return {"tool_choice": choice.mode, "allowed_tools": [*self._allowed(choice)]}
        if isinstance(choice, ChosenTool):
            return {"tool_choice": NamedTool(flat_name(choice.namespace, choice.name))}
        return {"tool_choice": choice}

    def _allowed(self, choice: AllowedTools) -> Iterator[str]:
        namespaces = {tool.name for tool in choice.tools if tool.type == "namespace"}
        for name, callee in self._callees.items():
            if callee.namespace and callee.namespace in namespaces:
                yield name
        for tool in choice.tools:
            if tool.type in ("function", "custom"):
                yield flat_name(tool.namespace, tool.name or "")

    def _add(
        self,
        tool: FunctionTool | CustomTool,
        path: str,
        namespace: str | None = None,
        preface: str = "",
    ) -> None:
        name = flat_name(namespace, tool.name)
        function = tool.function() | {"name": name}
        if preface:
            function["description"] = f"{preface}\n\n{tool.description or ''}".strip()
        if isinstance(tool, CustomTool) and tool.format.type == "grammar":
            self.ignored.append(f"{path}.format")  # the model is shown it, but not held to it
        self.functions.append({"type": "function", "function": function})
        self._callees[name] = Callee(tool.name, namespace, isinstance(tool, CustomTool))
