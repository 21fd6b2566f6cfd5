"""`tokenline query` and `tokenline chat`. Standard output gets only the model's text."""

import contextlib
import importlib
import re
import sys
from collections.abc import Generator
from typing import Annotated

import typer
from typer import Argument, Option

from tokenline.cli.common import (
    DEFAULT_TIMEOUT,
    ApiKey,
    Endpoint,
    Timeout,
    connect,
    escape_controls,
    fail,
    print_notice,
)
from tokenline.client.types import Event, Fields
from tokenline.client.url import DEFAULT_ENDPOINT
from tokenline.errors import BadRequestError, shown
from tokenline.events import Delta

Adapter = Annotated[str | None, Option(help="An adapter's name.", show_default="the base model")]
System = Annotated[str | None, Option(help="A system message.")]
MaxTokens = Annotated[int | None, Option(show_default="the rest of the context")]
Temperature = Annotated[float | None, Option(help="0 is greedy. Default: the model's.")]
Seed = Annotated[int | None, Option(help="Makes a sample repeatable.")]

CHAT_HELP = """\
/adapter NAME  answer with this adapter from now on; with no name, with the base model
/clear         forget the conversation
/exit          leave, as Ctrl-D does
/help          show this
Ctrl-C stops an answer."""


def query(
    prompt: Annotated[str, Argument(help="Piped text is added after it.", show_default=False)] = "",
    endpoint: Endpoint = DEFAULT_ENDPOINT,
    adapter: Adapter = None,
    system: System = None,
    raw: Annotated[bool, Option("--raw", help="Use no chat template.")] = False,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    seed: Seed = None,
    api_key: ApiKey = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Ask once, and print the answer as it streams."""
    text = _join_paragraphs(None if prompt == "-" else prompt, _read_piped_text())
    if not text:
        fail("give a prompt, as an argument or through a pipe")
    fields = Fields(adapter=adapter, max_tokens=max_tokens, temperature=temperature, seed=seed)
    with connect(endpoint, api_key, timeout) as client:
        if not raw:
            try:
                messages = [*_system_messages(system), {"role": "user", "content": text}]
                _print_stream(client.stream(**(fields | Fields(messages=messages))), [])
                return
            except BadRequestError as error:
                if error.code != "no_chat_template":
                    raise
        _print_stream(client.stream(_join_paragraphs(system, text), **fields), [])


def chat(
    endpoint: Endpoint = DEFAULT_ENDPOINT,
    adapter: Adapter = None,
    system: System = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    seed: Seed = None,
    api_key: ApiKey = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Hold a conversation. Ctrl-C stops an answer, and /help lists the commands."""
    fields = Fields(adapter=adapter, max_tokens=max_tokens, temperature=temperature, seed=seed)
    history = _system_messages(system)
    with connect(endpoint, api_key, timeout) as client:
        client.list_adapters()  # find a wrong address or key before anything is typed
        while (line := _read_line()) != "/exit":
            command, _, name = line.partition(" ")
            if line == "/clear":
                history = _system_messages(system)
            elif command in ("/help", "/?"):
                typer.echo(CHAT_HELP, err=True)
            elif command == "/adapter":
                names = [entry.name for entry in client.list_adapters()]
                if (name := name.strip()) and name not in names:
                    served = ", ".join(names) or "none"
                    print_notice(
                        f"there is no adapter named {shown(name)}; the server has {served}"
                    )
                else:
                    fields["adapter"] = name or None
            elif re.fullmatch(r"/[A-Za-z]+", line):  # "/etc/hosts" and "/think Why?" are text
                print_notice(f"{line} is not a command; /help lists them")
            elif line:
                messages = [*history, {"role": "user", "content": line}]
                pieces: list[str] = []
                try:
                    with contextlib.suppress(KeyboardInterrupt):
                        _print_stream(client.stream(**(fields | Fields(messages=messages))), pieces)
                    history = [*messages, {"role": "assistant", "content": "".join(pieces)}]
                except BadRequestError as error:
                    if error.code != "context_length_exceeded":
                        raise
                    print_notice(f"{error.message}; /clear starts anew")


def _print_stream(events: Generator[Event, None, None], pieces: list[str]) -> None:
    """Print the text as it comes. It is also added to `pieces`, so Ctrl-C does not lose it."""
    try:
        with contextlib.closing(events):
            for delta in (event for event in events if isinstance(event, Delta)):
                if delta.reasoning:
                    typer.secho(escape_controls(delta.reasoning), dim=True, nl=False, err=True)
                if delta.text:
                    pieces.append(delta.text)
                    sys.stdout.write(
                        escape_controls(delta.text) if sys.stdout.isatty() else delta.text
                    )
                    sys.stdout.flush()
    finally:
        if pieces and not pieces[-1].endswith("\n"):
            print(flush=True)


def _system_messages(system: str | None) -> list[dict[str, str]]:
    return [{"role": "system", "content": system}] if system else []


def _join_paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))


def _read_piped_text() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n").rstrip("\n")
    except UnicodeDecodeError as error:
        fail(f"the piped text is not UTF-8 at byte {error.start}")


def _read_line() -> str:
    """The user's next line, or `/exit` at the end of the input."""
    is_typed = sys.stdin.isatty()
    if is_typed:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives `input` its editing and history
    try:
        return input(">>> " if is_typed else "").removeprefix("\ufeff").strip()
    except EOFError:
        return "/exit"
    except UnicodeDecodeError:
        fail("the input is not UTF-8")
