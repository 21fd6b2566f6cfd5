"""Grammars for values that are not written as JSON: strings with no escapes, `True` and `None`."""

from collections.abc import Sequence
from typing import Any

from llguidance import regex_to_lark

from tokenline.text.constraint import Schema
from tokenline.text.formats.argument_types import OTHER_THAN_STRING
from tokenline.text.formats.lark import ANY_TEXT, Lark, either, literal, regex, without
from tokenline.text.formats.schemas import KEY, Member, NeedsJsonError, ToolSchema

_LEAP_YEAR = "[0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00"
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"([0-9]{{4}}-({_DAY})|({_LEAP_YEAR})-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_STRING_FORMATS = {  # a string in any other format is written as JSON
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "email": rf"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@{_LABEL}(\.{_LABEL})+",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:([A-Za-z0-9._~:/?#@!$&'()*+,;=-]|%[0-9A-Fa-f]{2})+",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
_VALUES_BY_TYPE: dict[str, list[bool | None]] = {"boolean": [True, False], "null": [None]}


def bare_string(schema: Schema) -> str:
    """Return a terminal for the unquoted text of a string that is valid under `schema`."""
    parts = [ANY_TEXT]
    if "enum" in schema:
        parts.append(either(map(literal, schema["enum"])))
    if "minLength" in schema or "maxLength" in schema:
        longest = int(schema["maxLength"]) if "maxLength" in schema else ""
        parts.append(f"/(?s:.){{{int(schema.get('minLength', 0))},{longest}}}/")
    if "format" in schema:
        if schema["format"] not in _STRING_FORMATS:
            raise NeedsJsonError
        parts.append(regex(_STRING_FORMATS[schema["format"]]))
    if "pattern" in schema:
        parts.append(_pattern_terminal(schema["pattern"]))
    return f"({' & '.join(parts)})"


def strings_and_others(tool: ToolSchema, node: Any) -> tuple[list[Schema], list[Schema]]:
    """Split the schemas that `node` allows into those of strings and the rest."""
    choices = tool.choices(node)
    if not choices:
        raise NeedsJsonError
    strings = [choice for choice in choices if choice["type"] == "string"]
    return strings, [choice for choice in choices if choice["type"] != "string"]


def json_or_python(lark: Lark, tool: ToolSchema, choices: Sequence[Schema]) -> str:
    """Return the grammar of a JSON value that may also be `True`, `False` or `None`."""
    options = [lark.json(tool.standalone(choices))]
    for choice in choices:
        values = _VALUES_BY_TYPE.get(choice["type"], [])
        options += (literal(repr(v)) for v in values if v in choice.get("enum", values))
    return either(options)


def bare_value(lark: Lark, tool: ToolSchema, node: Any, closer: str) -> str:
    """Return the grammar of a value and its closing tag, where strings have no quotes."""
    if node is True:  # any value, as for an unchecked tool, so text that begins like JSON is fine
        return lark.until(without(ANY_TEXT, closer.strip()), closer)
    strings, others = strings_and_others(tool, node)
    options = [f"{json_or_python(lark, tool, others)} {lark.tag(closer)}"] if others else []
    if strings:
        text = without(either(map(bare_string, strings)), closer.strip())
        if others:  # such text would be read as one of the others, so it has to be valid as that
            spellings = "|".join(sorted({OTHER_THAN_STRING[other["type"]] for other in others}))
            text += " & ~" + regex(rf"({spellings})([\n<](?s:.*))?")
        options.append(lark.until(f"({text})", closer))
    return either(options)


def key_grammar(member: Member) -> str:
    return regex(KEY) if member.key is None else literal(member.key)


def members_grammar(lark: Lark, pieces: Sequence[tuple[Member, str]], separator: str = "") -> str:
    """Join the grammars of an object's members, in the schema's order."""
    if pieces and pieces[0][0].key is None:  # any number of keys of the model's choosing
        piece = lark.rule(pieces[0][1])
        return f"({piece} ({separator} {piece})*)?"
    return lark.in_order([(piece, member.is_required) for member, piece in pieces], separator)


def _pattern_terminal(pattern: str) -> str:
    """Turn a schema's pattern, which may match anywhere, into a terminal for the whole text."""
    is_open_before, is_open_after = not pattern.startswith("^"), not pattern.endswith("$")
    inner = pattern.removeprefix("^").removesuffix("$")
    if "$" in inner or "^" in inner.replace("[^", "") or pattern.endswith("\\$"):
        raise NeedsJsonError
    before = "(?s:.*)" if is_open_before else ""
    after = "(?s:.*)" if is_open_after else ""
    whole = f"{before}(?:{inner}){after}"
    if "|" in inner and is_open_before != is_open_after:  # an anchor binds one branch only
        whole = inner
    return f"/{regex_to_lark(whole, 'dw')}/"
