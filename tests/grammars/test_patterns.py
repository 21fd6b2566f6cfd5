"""Choices, regular expressions and clients' grammars, through the real sandbox."""

import itertools
import re

import pytest

from tests.grammars.kit import VOCABULARY
from tests.text.grammars import allows
from tokenline.errors import BadRequestError
from tokenline.request import Pattern, Request
from tokenline.text.request_schemas import answer_constraint

SUMS = '?start: sum\nsum: INT ("+" INT)*  // a stray } in a comment\n%import common.INT\n'
TEXTS = ["".join(chars) for n in range(4) for chars in itertools.product("a1/+\né", repeat=n)]


async def compiled(compiler, kind, source):
    request = Request(prompt="a", pattern=Pattern(kind, source, f"structured_outputs.{kind}"))
    return (await compiler.compile(answer_constraint(request), VOCABULARY))[0]


def allowed(grammar, texts=TEXTS):
    return [text for text in texts if allows(grammar, text.encode())]


@pytest.mark.parametrize("regex", ["", r"^\d+$", r"\Aa?[/+]\Z", "a\n|.é", r"(?i)A{2,}\/?", "[^a]*"])
async def test_a_regular_expression_allows_what_pythons_matches(compiler, regex):
    expected = [text for text in TEXTS if re.fullmatch(regex, text)]
    assert allowed(await compiled(compiler, "regex", regex)) == expected


async def test_choices_are_taken_letter_for_letter(compiler):
    choices = ["", "a", "a1", "a1", '"\\ | .*', "東\n\x00\x7f😀", "}\nstart: x"]
    grammar = await compiled(compiler, "choice", choices)
    assert set(allowed(grammar, [*TEXTS, *choices])) == set(choices)


@pytest.mark.parametrize(
    "source",
    [SUMS, "\ufeff\r\n" + SUMS.replace("\n", "\r\n\r\n"), 'root ::= n ("+" n)*\nn ::= [0-9]+'],
)
async def test_a_grammar_may_be_lark_or_gbnf(compiler, source):
    assert allowed(await compiled(compiler, "grammar", source)) == ["1", "11", "111", "1+1"]


DOUBLING = "\n".join(f"T{i}: T{i + 1} T{i + 1}" for i in range(60))


@pytest.mark.parametrize(
    ("kind", "source", "words"),
    [
        ("regex", "(a", "regular expression is not valid: its syntax is wrong"),
        ("regex", "a\\", "lone backslash"),
        ("regex", "(?=a)a", "look-ahead"),
        ("regex", r"(a)\1", "backreference"),
        ("regex", r"[^\s\S]", "no value"),
        ("regex", "(" * 5000 + "a" + ")" * 5000, "regular expression"),
        ("regex", r"\w{2}\pL" * 50_000, "regular expression cannot be enforced"),
        ("grammar", 'a: "b"', "no rule named start"),
        ("grammar", "\nstart: other", "'other', and does not define it, near line 2"),
        ("grammar", 'start: "a"\n}\nmore: %lark {\nstart: "b"', "syntax is wrong, near line 2"),
        ("grammar", "start: start", "no value"),
        ("grammar", "start: <[9999]>", "a token that the model does not have"),
        ("grammar", 'start: x\nx[stop="b"]: /.*/', "option stop"),
        ("grammar", "root ::= missing", "not GBNF"),
        ("grammar", "start: " + "(" * 50_000 + '"a"' + ")" * 50_000, "grammar"),
        ("grammar", f'start: T0\n{DOUBLING}\nT60: "a"', "too large or too complex"),
        ("choice", [f"{n:x}" * 9 for n in range(100_000)], "list of choices cannot be enforced"),
    ],
    ids=lambda value: str(value[:30])[:30],
)
async def test_a_bad_one_is_refused_in_our_own_words(compiler, kind, source, words):
    with pytest.raises(BadRequestError, match=words) as refusal:
        await compiled(compiler, kind, source)
    assert refusal.value.param == f"structured_outputs.{kind}"
    assert not re.search(r"\n|llguidance|JSON schema", refusal.value.message)
