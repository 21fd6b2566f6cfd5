"""The tools of a request, as the plain functions that chat templates know.

A tool in a namespace becomes `namespace__name`, and a custom tool a function of one string.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Discriminator, Field

from tokenline.api.body import Body
from tokenline.api.fields.chat import FunctionName
from tokenline.api.replies import Json, dump
from tokenline.api.responses.unions import by_type, marked, tag
from tokenline.request import NamedTool

CUSTOM_INPUT = "input"  # the one parameter of a custom tool's function


def _writable(schema: Json) -> Json:
    """A number such as 1e999 is read as infinity, which a response could not repeat."""
    try:
        dump(schema)
    except ValueError:
        raise ValueError("holds a number that is too large") from None
    return schema


EchoedSchema = Annotated[Json, AfterValidator(_writable)]


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


class FunctionTool(Body):
    """A function that the model may call, with a JSON schema of its parameters."""

    accepted = ("defer_loading", "output_schema")  # with no tool search, all are offered at once

    type: Literal["function"] = "function"
    name: FunctionName
    description: str | None = None
    parameters: EchoedSchema | None = None
    strict: bool | None = None

    def function(self) -> Json:
        return self.model_dump(exclude={"type"}, exclude_none=True)

    def echoed(self) -> Json:
        return self.model_dump()


class CustomFormat(Body):
    """The form of a custom tool's input. The model is shown a grammar, and is not held to it."""

    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class CustomTool(Body):
    """A tool that takes free text, in place of JSON arguments."""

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
    """A named group of tools."""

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


def echoed(tools: Sequence[Tool]) -> list[Json]:
    """Those that the model is offered, as a response lists them."""
    return [tool.echoed() for tool in tools if not isinstance(tool, HostedTool)]


def ignored_tool_fields(tools: Sequence[Tool], path: str) -> Iterator[str]:
    """The paths of hosted tools, and of grammars, which the model is shown but not held to."""
    for i, tool in enumerate(tools):
        if isinstance(tool, HostedTool):
            yield f"{path}[{i}].{tool.type}"
        elif isinstance(tool, Namespace):
            yield from ignored_tool_fields(tool.tools, f"{path}[{i}].tools")
        elif isinstance(tool, CustomTool) and tool.format.type == "grammar":
            yield f"{path}[{i}].format"


class ChosenTool(Body):
    """`tool_choice` when it names the one tool to call."""

    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class AllowedTool(Body):
    """A tool or a namespace that may be called."""

    accepted = ("server_label",)

    type: str
    name: str | None = None
    namespace: str | None = None


class AllowedTools(Body):
    """`tool_choice` when only some of the tools on offer may be called."""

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

    def __init__(self, tools: Sequence[Tool], added: Sequence[Tool] = ()) -> None:
        """`added` come from the chat's items. Of two with one name, the later one is offered."""
        self._callees: dict[str, Callee] = {}
        self.params: dict[str, str] = {}  # where each function's schema stands, by its name
        earlier = {f["name"]: f for f in self._functions(added, "additional_tools.tools")}
        own = list(self._functions(tools, "tools"))
        for function in own:
            earlier.pop(function["name"], None)
        self.functions = [{"type": "function", "function": f} for f in (*earlier.values(), *own)]

    def callee(self, function_name: str) -> Callee:
        """Return the tool behind a function's name.

        A model may call a function that it was not offered; the client can tell it so.
        """
        return self._callees.get(function_name) or Callee(function_name)

    def choice_fields(self, choice: ToolChoice) -> Json:
        """Return these fields as arguments for `build_request`."""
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

    def _functions(
        self, tools: Sequence[Tool], path: str, namespace: str | None = None
    ) -> Iterator[Json]:
        for i, tool in enumerate(tools):
            if isinstance(tool, Namespace):
                members = list(self._functions(tool.tools, f"{path}[{i}].tools", tool.name))
                if members and tool.description:  # is told once, with the first tool
                    own = members[0].get("description", "")
                    members[0]["description"] = f"{tool.description}\n\n{own}".strip()
                yield from members
            elif not isinstance(tool, HostedTool):
                name = flat_name(namespace, tool.name)
                self._callees[name] = Callee(tool.name, namespace, isinstance(tool, CustomTool))
                self.params[name] = f"{path}[{i}].parameters"
                yield tool.function() | {"name": name}
