"""Calls that are JSON objects, `{"name": ..., "arguments": ...}`, which several formats wrap."""

import json
from collections.abc import Mapping

from tokenline.text.constraint import Schema
from tokenline.text.formats import values
from tokenline.text.formats.calls import NAME, CallReader
from tokenline.text.formats.lark import COMMA, Lark, either, literal
from tokenline.text.formats.reader import SPACE, Parse, strip_special

COLON = "/: ?/"
ARGUMENTS_KEYS = ('"arguments"', '"parameters"')


def read_calls(calls: CallReader, *, is_tagged: bool) -> Parse[bool]:
    """Read call objects that are split by commas or semicolons, in brackets or not.

    With no tag before it, an object is a call only if it names a tool on offer.
    """
    reader = calls.reader
    in_list = yield from reader.accept_after_space("[")
    while (yield from _read_call(calls, is_tagged)):
        if calls.is_full:
            return True
        has_separator = yield from reader.accept_after_space(",", ";")
        if not has_separator and not (yield from reader.looking_at("{")):
            return not in_list or (yield from calls.skip_closers("]"))
    return False


def call_grammar(lark: Lark, tools: Mapping[str, Schema]) -> str:
    """Return the grammar of one object that calls one of `tools`."""
    key = f"{COMMA} {literal(values.quoted('arguments'))} {COLON}"
    calls = (
        f'"{{" {name_grammar(name)} {key} {lark.json(schema)} "}}"'
        for name, schema in tools.items()
    )
    return lark.rule(either(calls))


def name_grammar(name: str) -> str:
    """Return `"name": "f"` in the lexemes of a JSON answer, so that both can start alike."""
    return f"{literal(values.quoted('name'))} {COLON} {literal(values.quoted(name))}"


def _read_call(calls: CallReader, is_tagged: bool) -> Parse[bool]:
    """Read one call object, with its keys in any order."""
    reader = calls.reader
    if not (yield from reader.accept_after_space("{")):
        return False
    name, arguments, is_sent = "", "{}", False
    keys = ['"name"', *ARGUMENTS_KEYS, '"id"', '"type"']
    while key := (yield from reader.accept_after_space(*keys)):
        if not (yield from reader.accept_after_space(":")):
            break
        yield from reader.take_while(SPACE)
        is_arguments = key in ARGUMENTS_KEYS
        used = ARGUMENTS_KEYS if is_arguments else (key,)
        keys = [other for other in keys if other not in used]  # each may come only once
        if is_arguments and name and (yield from reader.looking_at("{")):
            text = yield from calls.read_arguments_object(name)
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
            is_tool = bool(name and NAME.fullmatch(name)) if is_tagged else name in calls.tools
            if not is_tool:
                break
        if (yield from reader.accept_after_space("}")):
            if is_sent:
                reader.release()
                return True
            coerce = calls.argument_types(name).from_json
            return bool(name and arguments) and calls.add(name, coerce(arguments))
        if not (yield from reader.accept(",")):
            break
    return False


def _as_object(text: str) -> str:
    """Return the JSON object in `text`, even from inside a string, or "" if it holds none."""
    if text[0] == '"':
        text = values.to_json(strip_special(json.loads(text)) or "{}") or ""
    if text == "null":
        return "{}"
    return text if text.startswith("{") else ""
