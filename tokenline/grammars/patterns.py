"""Turns choices, a regular expression or a client's grammar into Lark that is safe to nest in ours.

It runs only in the sandbox.
"""

import json
import re

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from tokenline.errors import BadRequestError, shown
from tokenline.grammars.guidance import reason_for, refusal, subject
from tokenline.grammars.tester import GrammarTester
from tokenline.request import Pattern
from tokenline.text.constraint import LARK_OPTIONS

_GBNF_ROOT = re.compile(r"^[ \t]*root\s*::=", re.MULTILINE)
_NAME = r'"?(?P<name>[^";\s]+)'
# From llguidance's messages, which quote our own grammar, to ours. The first to match is used.
_UNSUPPORTED = {
    r"error: look-around|lookarounds not": "it has a look-ahead, a look-behind or a word boundary",
    r"error: backreferences": "it has a backreference",
    r"params not supported": "it has a rule with parameters",
    r"priority not supported": "it has a priority",
    r"statement not supported": "it has a directive other than %import, %ignore and %json",
    r"Unknown common regex": "it imports something other than a terminal of Lark's common",
    r"compile JSON schema": "the schema after its %json is faulty",
}
_MISTAKES = {
    r"regex parse error": "its syntax is wrong",
    r"no start rule": "it has no rule named start",
    rf"unknown (name:|grammar) {_NAME}": "it uses {name}, and does not define it",
    rf"duplicate \w+: {_NAME}": "it defines {name} twice",
    rf"circular reference in token {_NAME}": "its terminal {name} refers to itself",
    r"unknown special token|Token range": "it names a token that the model does not have",
    r"Expected token|expecting|lexer error": "its syntax is wrong",
}
# These make llguidance take tokens back or sample in its own way, which no runner follows.
_RULE_OPTION = re.compile(
    r"^[ \t]*[?!]?[\w-]+[ \t]*\[[^\n]*?\b(stop|max_tokens|temperature)[ \t]*=", re.MULTILINE
)


def pattern_lark(pattern: Pattern, tester: GrammarTester) -> str:
    """Return the pattern as a whole, tested grammar, or raise `BadRequestError`."""
    lark = _as_lark(pattern)
    # It is tried alone, so that a stray brace cannot end the block that it will stand in.
    alone = f"{lark}\n{LARK_OPTIONS}"
    if (
        error := tester.compile_error(alone)
        or tester.text_walk_error(alone)
        or tester.structure_walk_error(alone)
    ):
        raise _explained(error, pattern)
    return lark


def _as_lark(pattern: Pattern) -> str:
    source = pattern.source
    if not isinstance(source, str):
        # One terminal, as the parser is slow with many alternatives and the lexer is not.
        return f"start: CHOICE\nCHOICE: {' | '.join(map(_literal, dict.fromkeys(source)))}"
    if pattern.kind == "regex":
        regex = regex_to_lark(_portable(pattern, source), use_ascii="d")
        return f"start: /{regex}/" if source else 'start: ""'
    source = source.removeprefix("\ufeff").replace("\r\n", "\n")
    if _GBNF_ROOT.search(source):
        try:
            return gbnf_to_lark(source)
        except Exception:  # the converter has no exception class of its own
            raise _invalid("it is not GBNF, or uses a rule that it lacks", pattern) from None
    if option := _RULE_OPTION.search(source):
        raise refusal(f"it has a rule with the option {option[1]}", pattern.param)
    return source


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _portable(pattern: Pattern, regex: str) -> str:
    """Translate Python's spelling of the end of the text to Rust's."""
    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # llguidance would drop it
        raise _invalid("it ends with a lone backslash", pattern)
    return re.sub(r"(?s)\\.", lambda escape: r"\z" if escape[0] == r"\Z" else escape[0], regex)


def _explained(error: str, pattern: Pattern) -> BadRequestError:
    """Turn llguidance's error into one about the client's own pattern."""
    message = re.split(r"\n +\d+ \| ", error, maxsplit=1)[0]  # without the quoted lines
    line_number = re.match(r"(?:at )?(\d+)\(", message)
    is_lark = pattern.kind == "grammar" and not _GBNF_ROOT.search(str(pattern.source))
    where = f", near line {line_number[1]}" if line_number and is_lark else ""
    for symptom, reason in _UNSUPPORTED.items():
        if re.search(symptom, message):
            return refusal(reason + where, pattern.param)
    for symptom, reason in _MISTAKES.items():
        if found := re.search(symptom, message):
            names = {key: shown(name) for key, name in found.groupdict().items()}
            return _invalid(reason.format(**names) + where, pattern)
    return refusal(reason_for(error), pattern.param)


def _invalid(reason: str, pattern: Pattern) -> BadRequestError:
    message = f"The {subject(pattern.param)} is not valid: {reason}."
    return BadRequestError(message, param=pattern.param)
