"""A reply that is one fenced block of JSON calls, as small models of any family may write it.

No template asks for this, so there is no grammar for it.
"""

from tokenline.text.formats import json_calls, values
from tokenline.text.formats.calls import CallReader
from tokenline.text.formats.reader import SPACE, Parse, Reader, parse_whole

FENCE = "```"
_OPENERS = (f"{FENCE}json", f"{FENCE}JSON", FENCE)


def read(calls: CallReader) -> Parse[bool]:
    """Read the block's calls. If any text follows it, it is an example and not a call."""
    reader = calls.reader
    if not (yield from _starts_like_a_call(reader)):
        return False
    reader.put_back()
    yield from reader.accept_after_space(*_OPENERS)
    yield from reader.take_while(SPACE)
    block = yield from values.read_value(reader)
    if not block or not (yield from reader.accept_after_space(FENCE)):
        return False
    yield from reader.take_while(SPACE)
    if (yield from reader.peek()):
        return False
    block_calls = CallReader(Reader(block), calls.tools, is_enforced=False, only_one=False)
    if not parse_whole(json_calls.read_calls(block_calls, is_tagged=False)):
        return False
    return all(calls.add(call.name, call.arguments) for call in block_calls.drain())


def _starts_like_a_call(reader: Reader) -> Parse[bool]:
    """Look at the block's first key, so that any other block can stream as text at once."""
    yield from reader.accept(*_OPENERS)
    yield from reader.accept_after_space("[")
    keys = ('"name"', '"type"', *json_calls.ARGUMENTS_KEYS)
    is_object = yield from reader.accept_after_space("{")
    return bool(is_object and (yield from reader.accept_after_space(*keys)))
