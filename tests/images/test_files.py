"""Image files read as a viewer shows them, and bad ones are refused by their headers."""

import base64
import random
import struct
import zlib

import numpy as np
import PIL.Image
import pytest

from tests.support.pictures import data_url, plain, saved
from tokenline.errors import BadRequestError
from tokenline.images.files import checked_image
from tokenline.images.urls import read_data_url
from tokenline.settings import Settings

SETTINGS = Settings()
ORIENTATION = 0x0112
# Four fields of colour, so that each turn and mirror image differs.
LOOK = np.kron(
    np.array([[(200, 30, 30), (30, 200, 30)], [(30, 30, 200), (240, 220, 40)]], np.uint8),
    np.ones((16, 32, 1), np.uint8),
)
UPRIGHT = PIL.Image.fromarray(LOOK)
# By EXIF's orientation: the rows that a camera stores for an upright picture.
AS_STORED = {
    1: LOOK,
    2: LOOK[:, ::-1],
    3: LOOK[::-1, ::-1],
    4: LOOK[::-1],
    5: LOOK.swapaxes(0, 1),
    6: np.rot90(LOOK),
    7: LOOK[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(LOOK, -1),
}


def read(file):
    image = checked_image(file, SETTINGS).decode()
    assert image.mode == "RGB"
    return np.asarray(image).astype(int)


def assert_looks_like(file, expected):
    pixels = read(file)
    assert pixels.shape == expected.shape
    assert np.abs(pixels - expected).mean() < 6  # lossy formats blur the edges


def png(width, height, bit_depth, colour_type, rows=b""):
    header = struct.pack(">IIBBBBB", width, height, bit_depth, colour_type, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", AS_STORED)
def test_a_photo_is_turned_upright(file_format, orientation):
    exif = PIL.Image.Exif()
    exif[ORIENTATION] = orientation
    stored = PIL.Image.fromarray(AS_STORED[orientation].copy())
    assert_looks_like(saved(stored, file_format, exif=exif), LOOK)


SAME_LOOK = {
    "cmyk": saved(UPRIGHT.convert("CMYK"), "JPEG"),
    "palette": saved(UPRIGHT.quantize(4)),
    "progressive": saved(UPRIGHT, "JPEG", progressive=True),
    "opaque alpha": saved(UPRIGHT.convert("RGBA")),
    "animation": saved(UPRIGHT, "GIF", save_all=True, append_images=[UPRIGHT.rotate(180)]),
    "with a depth map": saved(UPRIGHT, "MPO", save_all=True, append_images=[UPRIGHT.rotate(180)]),
    "with a video after it": saved(UPRIGHT, "JPEG") + random.Random(0).randbytes(100_000),
    "damaged exif": saved(UPRIGHT, "JPEG", exif=b"Exif\0\0MM\0*\xff\xff\xff\xff"),
    "16 bits": png(64, 32, 16, 2, b"".join(b"\0" + row.repeat(2).tobytes() for row in LOOK)),
}


@pytest.mark.parametrize("name", SAME_LOOK)
def test_other_ways_to_save_a_picture_look_the_same(name):
    assert_looks_like(SAME_LOOK[name], LOOK)


def test_grey_with_16_bits_is_scaled_and_not_clipped():
    file = png(3, 1, 16, 0, b"\0" + struct.pack(">3H", 0x1010, 0x8080, 0xFFFF))
    assert read(file)[0, :, 0].tolist() == [0x10, 0x80, 0xFF]


def test_what_is_transparent_shows_white_and_not_the_colour_under_it():
    rgba = PIL.Image.fromarray(np.array([[(9, 9, 9, 0), (0, 0, 0, 128), (9, 9, 9, 255)]], np.uint8))
    for file in (saved(rgba), saved(rgba.convert("LA")), saved(rgba, "WEBP", lossless=True)):
        assert read(file)[0, :, 0].tolist() == [255, 127, 9]
    palette = PIL.Image.frombytes("P", (2, 1), b"\0\1")
    palette.putpalette([9, 9, 9, 200, 0, 0])
    for file_format in ("PNG", "GIF"):
        pixels = read(saved(palette, file_format, transparency=0))
        assert pixels[0].tolist() == [[255, 255, 255], [200, 0, 0]]


@pytest.mark.parametrize("side", [9000, 100_000])
def test_too_many_pixels_are_refused_from_the_header_alone(side):
    with pytest.raises(BadRequestError, match="TOKENLINE_MAX_IMAGE_PIXELS"):
        checked_image(png(side, side, 8, 2), SETTINGS)


@pytest.mark.parametrize("size", [(201, 1), (1, 30_000)])
def test_a_thin_strip_is_refused_from_the_header_alone(size):
    checked_image(png(200, 1, 8, 2), SETTINGS)
    with pytest.raises(BadRequestError, match="aspect ratio over 200"):
        checked_image(png(*size, 8, 2), SETTINGS)


def test_a_jpeg_that_repeats_its_scans_is_refused_before_it_is_decoded():
    file = SAME_LOOK["progressive"]
    last_scan = file[file.rindex(b"\xff\xda") : -2]
    with pytest.raises(BadRequestError, match="scans"):
        checked_image(file[:-2] + last_scan * 1000 + file[-2:], SETTINGS)


@pytest.mark.parametrize("file", [b"", b"<svg/>", saved(UPRIGHT, "TIFF")], ids=len)
def test_another_format_is_refused_with_those_that_work(file):
    with pytest.raises(BadRequestError, match="JPEG, PNG, WebP or GIF"):
        checked_image(file, SETTINGS)


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "GIF"])
def test_a_damaged_file_is_read_or_refused_and_never_crashes(file_format):
    whole, rng = saved(UPRIGHT, file_format), random.Random(0)
    with pytest.raises(BadRequestError):
        read(whole[: len(whole) * 2 // 3])
    for _ in range(100):
        file = bytearray(whole)
        file[rng.randrange(len(file))] = rng.randrange(256)
        try:
            checked_image(bytes(file), Settings.model_construct(max_image_pixels=9999)).decode()
        except BadRequestError as error:
            assert error.code in ("invalid_image", "limit_exceeded")


def test_base64_is_read_as_tools_write_it():
    file = plain("red") + b"\xff\xfe\xfb\xff"
    file += b"\xff" * ((1 - len(file)) % 3)  # so that it needs padding
    spellings = [
        data_url(file),
        data_url(file).rstrip("="),
        "data:;base64," + base64.encodebytes(file).decode().replace("\n", "\r\n"),
        " DATA:image/jpg;name=a.jpg;BASE64," + base64.urlsafe_b64encode(file).decode(),
    ]
    assert [read_data_url(url) for url in spellings] == [file] * len(spellings)


@pytest.mark.parametrize("url", ["data:image/png;base64,é", "data:;base64,A", "data:,AAAA"])
def test_other_data_is_refused(url):
    with pytest.raises(BadRequestError, match="base64"):
        read_data_url(url)
