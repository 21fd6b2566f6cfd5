"""Runs a request's grammar as the PyTorch runner does."""

from tokenline.grammars.matcher import Matchers

MATCHERS = Matchers()


async def grammar_for(compiler, kit, **fields):
    constraint = kit.encode(**fields).constraint
    return (await compiler.compile(constraint, kit.codec.vocabulary))[0]


def allows(grammar, ids):
    matcher = MATCHERS.make_now(grammar)
    for token in ids:
        if not matcher.allowed(len(grammar.vocabulary.pieces))[token]:
            return False
        matcher.advance(token)
    return matcher.is_complete()
