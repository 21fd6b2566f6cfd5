"""The interface of a tool-call format: a parser, and a grammar that allows only what it parses."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

from tokenline.request import Message
from tokenline.text.constraint import Schema
from tokenline.text.formats.calls import CallReader
from tokenline.text.formats.lark import Lark
from tokenline.text.formats.reader import Parse


@dataclass(frozen=True)
class AllowedCalls:
    """The calls that a grammar is to allow."""

    tools: Mapping[str, Schema]  # each tool's parameters, by its name
    several: bool  # more than one call may follow
    beside_text: bool  # the model may write free text instead


class CallFormat(ABC):
    """One family's way to write tool calls."""

    # The tags that begin calls, the usual one first. An empty one is the start of the answer.
    openers: tuple[str, ...]
    # Where formats share an opener: what comes next in this one. Empty means anything else.
    follows: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()  # the other markup that may be special tokens
    # Shows that a chat template uses this format, when it renders `sample_tool(key="...")`.
    # White space does not count.
    signature: str

    @abstractmethod
    def read(self, calls: CallReader, opener: str) -> Parse[bool]:
        """Parse what follows `opener`, report its calls, and return whether all were complete."""

    @abstractmethod
    def grammar(self, lark: Lark, allowed: AllowedCalls, opener: str) -> str:
        """Return the Lark for what follows `opener`."""


class UntaggedFormat(CallFormat):
    """A format whose calls may open the answer with no tag before them."""

    @abstractmethod
    def head(self, name: str) -> str:
        """Return a terminal for as much of a call's start as tells it from text."""


class PromptedFormat(CallFormat):
    """A format that we write ourselves, for templates that leave out tools or past calls."""

    pattern: str  # a call with placeholders, for the instructions

    @abstractmethod
    def write(self, functions: list[Message]) -> str:
        """Write calls as the model would, given each one's `name` and `arguments`."""
