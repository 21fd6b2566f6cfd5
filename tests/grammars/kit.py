"""Compiles schemas through the real sandbox, for a vocabulary of bytes."""

import json
from types import SimpleNamespace

from tokenline.errors import BadRequestError
from tokenline.grammars.matcher import Matchers
from tokenline.text.constraint import Constraint, RequestSchema, plain_json_lark

VOCABULARY = SimpleNamespace(pieces=[bytes([byte]) for byte in range(256)], special_ids=())
MATCHERS = Matchers()


def compile_schema(compiler, schema, strict=False, write_lark=plain_json_lark):
    given = RequestSchema("response_format", schema, strict)
    return compiler.compile(Constraint([given], write_lark, is_plain_json=True), VOCABULARY)


def accepts(grammar, value):
    matcher = MATCHERS.make_now(grammar)
    try:
        for byte in json.dumps(value).encode():
            matcher.advance(byte)
    except BadRequestError:
        return False
    return matcher.is_complete()
