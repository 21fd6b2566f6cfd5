import asyncio
import threading

import pytest

from tests.grammars.kit import VOCABULARY
from tests.service.hostile_schemas import optional_properties
from tests.support.grammars import json_grammar
from tokenline.errors import BadRequestError
from tokenline.grammars import matcher as matcher_module
from tokenline.grammars.guidance import make_matcher
from tokenline.grammars.matcher import Matchers


@pytest.fixture
def compiled(monkeypatch):
    """The grammars that llguidance has been given."""
    larks = []

    def counted(tokenizer, lark):
        larks.append(lark)
        return make_matcher(tokenizer, lark)

    monkeypatch.setattr(matcher_module, "make_matcher", counted)
    return larks


async def test_many_choices_share_one_compile_but_not_their_places(compiled):
    matchers, grammar = Matchers(), json_grammar({"const": 1}, VOCABULARY)
    first, *others = await asyncio.gather(*(matchers.make(grammar) for _ in range(128)))
    first.advance(ord("1"))
    assert first.is_complete() and not any(other.is_complete() for other in others)
    assert len(compiled) == 1


async def test_a_costly_compile_holds_up_no_cheap_one(monkeypatch):
    costly = json_grammar({"const": "costly"}, VOCABULARY, compile_seconds=1.0)
    release = threading.Event()

    def held(tokenizer, lark):
        assert lark != costly.lark or release.wait(20)
        return make_matcher(tokenizer, lark)

    monkeypatch.setattr(matcher_module, "make_matcher", held)
    matchers = Matchers()
    waiting = asyncio.gather(*(matchers.make(costly) for _ in range(128)))
    await asyncio.sleep(0)
    await matchers.make(json_grammar({"const": "cheap"}, VOCABULARY))
    assert not waiting.done()
    release.set()
    await waiting


def test_a_failure_midway_is_in_our_words_and_does_not_outlive_its_job(compiled):
    grammar = json_grammar(optional_properties(600), VOCABULARY, param="tools")
    matchers = Matchers()
    matcher = matchers.make_now(grammar)
    with pytest.raises(BadRequestError, match="too many ways open") as refusal:
        for byte in b'{"k0":1,':
            matcher.advance(byte)
            matcher.allowed(256)
    assert refusal.value.param == "tools"
    matchers.make_now(grammar)
    assert len(compiled) == 2  # copies share a lexer, which stays broken once it has hit a limit
