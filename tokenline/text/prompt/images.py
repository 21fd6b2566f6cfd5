"""Carries a chat's images through the template and into the prompt's ids.

The rewrites that fit a chat to a template join and split strings. So until the template runs, an
image is a stand-in in its message's text, which no user can guess.
"""

import re
import secrets
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import groupby
from typing import Any

from tokenline.contract import PreparedImage
from tokenline.errors import BadRequestError
from tokenline.request import Message

_SECRET = secrets.token_hex(16)
_STAND_IN = re.compile(rf"{_SECRET}(\d+);")
_MOVED_NOTE = "[See the image in the next message.]"


def with_stand_ins(messages: Sequence[Message]) -> tuple[list[Message], list[PreparedImage]]:
    """Make each message's content a string. Also returns the images, by their numbers."""
    images: list[PreparedImage] = []

    def as_text(part: str | PreparedImage) -> str:
        if isinstance(part, str):
            return part
        images.append(part)
        return f"{_SECRET}{len(images) - 1};"

    as_strings = [
        {**message, "content": "".join(map(as_text, message["content"]))}
        if isinstance(message.get("content"), list)
        else message
        for message in messages
    ]
    return as_strings, images


def with_image_parts(messages: Sequence[Message]) -> tuple[list[Message], list[int]]:
    """Turn stand-ins into the parts that templates read. Also returns their numbers, in order."""
    numbers: list[int] = []

    def parts(text: str) -> Iterator[dict[str, Any]]:
        for position, piece in enumerate(_STAND_IN.split(text)):  # text and numbers, in turn
            if position % 2:
                numbers.append(int(piece))
                yield {"type": "image"}
            elif piece:
                yield {"type": "text", "text": piece}

    rewritten = []
    for message in messages:
        content = message.get("content") or ""
        text = content if isinstance(content, str) else content[0]["text"]  # `content_as_parts`
        rewritten.append({**message, "content": [*parts(text)]} if _SECRET in text else message)
    return rewritten, numbers


def result_images_as_user(messages: Sequence[Message]) -> list[Message]:
    """Move the images in tools' results to a user's message after them.

    Many templates read a result only as a string.
    """
    rewritten: list[Message] = []
    for are_results, group in groupby(messages, key=lambda message: message["role"] == "tool"):
        run = list(group)
        stand_ins = "".join(
            found[0] for m in run for found in _STAND_IN.finditer(m["content"] or "")
        )
        if are_results and stand_ins:
            run = [{**m, "content": _STAND_IN.sub(_MOVED_NOTE, m["content"] or "")} for m in run]
            run.append({"role": "user", "content": stand_ins})
        rewritten += run
    return rewritten


def with_markup(text: str, images: Sequence[PreparedImage]) -> str:
    """Replace each placeholder that the template wrote with its image's markup."""
    first, *rest = text.split(images[0].placeholder)
    if len(rest) != len(images):
        message = f"the chat template wrote {len(rest)} placeholders for {len(images)} images"
        raise BadRequestError(message, param="messages")
    return first + "".join(image.markup + after for image, after in zip(images, rest, strict=True))


def check_image_tokens(ids: Sequence[int], images: Sequence[PreparedImage]) -> None:
    """Refuse a text that spells an image token which the tokenizer does not mark as special."""
    if images and ids.count(images[0].token_id) != sum(image.num_tokens for image in images):
        message = "the text of a chat with images cannot hold this model's image token"
        raise BadRequestError(message, param="messages")


def cut_between_images(
    ids: Sequence[int],
    images: Sequence[PreparedImage],
    num_tokens: int,
    *,
    keeps_end: bool,
    encode: Callable[[str], list[int]],
    special_ids: Collection[int],
) -> tuple[list[int], list[PreparedImage]]:
    """Keep at most `num_tokens` ids. An image that the cut would fall in is left out whole.

    `ids` must reach past the cut by the length of one image's markup, or be the whole prompt.
    """
    step = -1 if keeps_end else 1  # with all in reverse, it is always the start that is kept
    ids, token_id = list(ids[::step]), images[0].token_id
    positions = [position for position, token in enumerate(ids) if token == token_id]
    kept: list[PreparedImage] = []
    for image in images[::step]:
        own, positions = positions[: image.num_tokens], positions[image.num_tokens :]
        if not own:
            break
        num_before, num_after = _delimiter_lengths(encode(image.markup)[::step], image, special_ids)
        start, end = own[0] - num_before, own[-1] + 1 + num_after
        # Markup with no delimiters gets them from the template, as Qwen's does `<|vision_start|>`.
        if not (num_before or num_after):
            start -= start > 0 and ids[start - 1] in special_ids and ids[start - 1] != token_id
            end += end < len(ids) and ids[end] in special_ids and ids[end] != token_id
        if end > num_tokens:
            num_tokens = min(num_tokens, start)
            break
        kept.append(image)
    return ids[:num_tokens][::step], kept[::step]


def _delimiter_lengths(
    markup_ids: Sequence[int], image: PreparedImage, special_ids: Collection[int]
) -> tuple[int, int]:
    """Count the markup's ids before its first image token, and after its last.

    Plain text at either edge is not counted, as it may merge with the text beside it.
    """
    own = [position for position, token in enumerate(markup_ids) if token == image.token_id]
    special = own + [position for position, token in enumerate(markup_ids) if token in special_ids]
    return own[0] - min(special), max(special) - own[-1]
