"""Checks an image file by its header, and decodes it to the pixels that a viewer would show."""

import contextlib
import functools
import hashlib
import io

import PIL.Image
import PIL.ImageOps
from PIL.JpegImagePlugin import JpegImageFile

from tokenline.contract import Image
from tokenline.errors import BadRequestError, first_line
from tokenline.settings import Settings

# By Pillow's name. Its other decoders never see a request's bytes. JPEG covers phones' MPO files.
MEDIA_TYPES = {"JPEG": "image/jpeg", "PNG": "image/png", "WEBP": "image/webp", "GIF": "image/gif"}
# A progressive JPEG has about ten scans. Each is a pass over all pixels, and may take few bytes.
MAX_JPEG_SCANS = 1000
_START_OF_SCAN = b"\xff\xda"
# Some processors scale the short side up before they crop, so a thin strip would take gigabytes.
MAX_ASPECT_RATIO = 200


def checked_image(file: bytes, settings: Settings) -> Image:
    """Read the header only, and raise `BadRequestError` for a wrong format or too many pixels."""
    with _open(file) as image:
        width, height = image.size
    what = f"the number of pixels in this {width}x{height} image"
    settings.check("max_image_pixels", width * height, what)
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        message = f"this {width}x{height} image has an aspect ratio over {MAX_ASPECT_RATIO}"
        raise BadRequestError(message, code="limit_exceeded")
    if isinstance(image, JpegImageFile) and file.count(_START_OF_SCAN) > MAX_JPEG_SCANS:
        message = f"the JPEG file has over {MAX_JPEG_SCANS} scans"
        raise BadRequestError(message, code="limit_exceeded")
    return Image(hashlib.sha256(file).hexdigest(), functools.partial(decode, file))


def decode(file: bytes) -> PIL.Image.Image:
    """Return the file's first frame as upright RGB pixels."""
    image = _open(file)
    try:
        image.load()
    except Exception as error:  # each decoder has its own errors
        raise _damaged(error) from None
    with contextlib.suppress(Exception):  # a viewer shows a photo whose EXIF data is damaged, too
        PIL.ImageOps.exif_transpose(image, in_place=True)
    return _as_rgb(image)


def _open(file: bytes) -> PIL.Image.Image:
    try:
        return PIL.Image.open(io.BytesIO(file), formats=list(MEDIA_TYPES))
    except PIL.UnidentifiedImageError:
        raise BadRequestError(
            "the file is not a readable JPEG, PNG, WebP or GIF image; convert other formats, "
            "such as HEIC, first",
            code="invalid_image",
        ) from None
    except PIL.Image.DecompressionBombError:  # Pillow's own limit is above any value of ours
        message = "the image has more pixels than the limit (TOKENLINE_MAX_IMAGE_PIXELS)"
        raise BadRequestError(message, code="limit_exceeded") from None
    except Exception as error:
        raise _damaged(error) from None


def _as_rgb(image: PIL.Image.Image) -> PIL.Image.Image:
    if image.mode == "I;16":  # `convert` would clip 16-bit grey to white, and not scale it
        return image.point(lambda value: value / 256).convert("L").convert("RGB")
    if image.has_transparency_data:  # `convert` would show the colours that are hidden under it
        overlay = image if image.mode == "RGBA" else image.convert("RGBA")
        background = PIL.Image.new("RGB", image.size, "white")
        background.paste(overlay, mask=overlay)
        return background
    return image if image.mode == "RGB" else image.convert("RGB")


def _damaged(error: Exception) -> BadRequestError:
    message = f"the image file is damaged or incomplete ({first_line(error)[:100]})"
    return BadRequestError(message, code="invalid_image")
