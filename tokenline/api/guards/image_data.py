"""Lets a body be larger than `MAX_BODY_BYTES` by its images, and by nothing else.

That limit bounds the objects that parsing builds and the text that is tokenized. An image is one
string, and has a limit of its own.
"""

import re

from tokenline.errors import TooLargeError
from tokenline.settings import Settings

# What comes before an image's data, in a data URL and in Anthropic's `source`. Both begin with a
# key, so nothing inside a message's text can match: its quotes are escaped.
_BEFORE_DATA = re.compile(
    rb'"(?:(?:image_)?url"\s{0,8}:\s{0,8}"data:[^",]{0,256},|data"\s{0,8}:\s{0,8}")'
)


def max_body_bytes(settings: Settings, *, reads_images: bool) -> int:
    """Return the size of the largest body. Base64 takes four bytes for three."""
    return settings.max_body_bytes + (settings.max_image_bytes * 4 // 3 if reads_images else 0)


def body_too_large(settings: Settings, *, reads_images: bool) -> TooLargeError:
    message = f"the body is over the limit of {settings.max_body_bytes} bytes"
    message += " (TOKENLINE_MAX_BODY_BYTES)"
    if reads_images:
        message += f", beside {settings.max_image_bytes} of images (TOKENLINE_MAX_IMAGE_BYTES)"
    return TooLargeError(message)


def size_without_images(json: bytes | bytearray, limit: int) -> int:
    """Count the bytes that are not base64 data. The search ends once they are over `limit`."""
    position = num_image_bytes = 0
    while found := _BEFORE_DATA.search(json, position, limit + num_image_bytes):
        if (position := json.find(b'"', found.end())) < 0:
            break
        num_image_bytes += position - found.end()
    return len(json) - num_image_bytes


def check_size_without_images(body: bytes | bytearray, settings: Settings) -> None:
    limit = settings.max_body_bytes
    if len(body) > limit and size_without_images(body, limit) > limit:
        raise body_too_large(settings, reads_images=True)
