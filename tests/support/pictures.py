"""Small image files, and the parts that carry them in each dialect."""

import base64
import functools
import io

import PIL.Image

from tokenline.hub import download_files

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@functools.cache
def smol_vlm_without_weights():
    names = ["config", "generation_config", "chat_template", "tokenizer", "tokenizer_config"]
    names += ["preprocessor_config", "processor_config"]
    return download_files(SMOL_VLM, [f"{name}.json" for name in names])


def saved(image, file_format="PNG", **options):
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


def plain(colour, size=(8, 8)):
    """A PNG file of one colour."""
    return saved(PIL.Image.new("RGB", size, colour))


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def _url(source):
    return data_url(source) if isinstance(source, bytes) else source


def chat_part(source):
    """`source` is a file's bytes or a URL, here and below."""
    return {"type": "image_url", "image_url": {"url": _url(source)}}


def responses_part(source):
    return {"type": "input_image", "image_url": _url(source), "detail": "auto"}


def messages_block(source):
    if isinstance(source, str):
        return {"type": "image", "source": {"type": "url", "url": source}}
    data = base64.b64encode(source).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def text_part(text):
    return {"type": "text", "text": text}


def from_user(*parts):
    return [{"role": "user", "content": list(parts)}]
