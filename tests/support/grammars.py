"""Grammars for tests that give a runner its jobs directly, with no compiler in between."""

from tokenline.contract import Grammar
from tokenline.text.constraint import plain_json_lark, styled_schema


def json_grammar(schema, vocabulary, **fields):
    return Grammar(plain_json_lark([schema]), vocabulary, styled_schema(schema), **fields)


def lark_grammar(rules, vocabulary, **fields):
    return Grammar(f'%llguidance {{"no_forcing": true}}\n{rules}', vocabulary, **fields)
