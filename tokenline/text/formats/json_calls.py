"""Calls that are JSON objects, `{"name": ..., "arguments": ...}`, which several formats wrap."""

import json
from collections.abc import Mapping

from tokenline.text.constraint import Schema
from tokenline.text.formats import values
from tokenline.text.formats.calls import NAME, CallReader
from tokenline.text.formats.lark import COMMA, Lark, either, literal
from tokenline.text.formats.reader import SPACE, Parse, without_marks

COLON = "/: ?/"
ARGUMENTS_KEYS = ('"arguments"', '"parameters"')


def read_calls(calls: CallReader, *, is_tagged: bool) -> Parse[bool]:
    """Objects split by commas or semicolons, in brackets or not.

    With no tag to say so, an object is a call only if it names a tool on offer.
    """
    reader = calls.reader
    in_list = yield from reader.accept_after_space("[")
    while (yield from _read_call(calls, is_tagged)):
        if calls.is_full:
            return True
        if not (yield from reader.accept_after_space(",", ";")) and not (
            yield from reader.sees("{")
        ):
            return not in_list or (yield from calls.close("]"))
    return False


def call_grammar(lark: Lark, tools: Mapping[str, Schema]) -> str:
    """One object that calls one of `tools`."""
    key = f"{COMMA} {literal(values.quoted('arguments'))} {COLON}"
    calls = (
        f'"{{" {name_grammar(name)} {key} {lark.json(schema)} "}}"'
        for name, schema in tools.items()
    )
    return lark.rule(either(calls))


def name_grammar(name: str) -> str:
    """In the pieces that a JSON answer is lexed in, so that both can start alike."""
    return f"{literal(values.quoted('name'))} {COLON} {literal(values.quoted(name))}"


def _read_call(calls: CallReader, is_tagged: bool) -> Parse[bool]:
    """One object, with its keys in any order."""
    reader = calls.reader
    if not (yield from reader.accept_after_space("{")):
        return False
    name, arguments, is_sent = "", "{}", False
    keys = ['"name"', *ARGUMENTS_KEYS, '"id"', '"type"']
    while key := (yield from reader.accept_after_space(*keys)):
        if not (yield from reader.accept_after_space(":")):
            break
        yield from reader.take_all(SPACE)
        is_arguments = key in ARGUMENTS_KEYS
        keys = [k for k in keys if k not in (ARGUMENTS_KEYS if is_arguments else [key])]
        if is_arguments and name and (yield from reader.sees("{")):
            text = yield from calls.arguments_object(name)
        else:
            text = yield from values.read_value(reader)
        if text is None:
            break
        if calls.is_streaming:
            is_sent = calls.add(name, text)
        elif is_arguments:
            arguments = _as_object(text)
        elif key == '"name"':
            name = json.loads(text) if text[0] == '"' else ""
            if not (name and NAME.fullmatch(name) if is_tagged else name in calls.tools):
                break
        if (yield from reader.accept_after_space("}")):
            if is_sent:
                reader.release()
                return True
            typed = calls.parameters(name).from_json
            return bool(name and arguments) and calls.add(name, typed(arguments))
        if not (yield from reader.accept(",")):
            break
    return False


def _as_object(text: str) -> str:
    """The text of a JSON object, even from inside a string; nothing if `text` holds none."""
    if text[0] == '"':
        text = values.to_json(without_marks(json.loads(text)) or "{}") or ""
    return "{}" if text == "null" else text if text[:1] == "{" else ""
