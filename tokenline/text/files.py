"""Reads what the text layer needs from a model's folder or an adapter's files."""

import json
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenline.repository import GGUF_INDEX
from tokenline.text.prompt.template import Source

_VOCABULARY_FILES = {"tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt"}
_PROCESSOR_TEMPLATE_FILES = ("chat_template.json", "processor_config.json")


@dataclass(frozen=True)
class ModelFacts:
    """What the text layer takes from a model's config files, and not from its tokenizer."""

    end_ids: frozenset[int]
    begin_id: int | None
    is_encoder_decoder: bool


def read_facts(folder: Path) -> ModelFacts:
    config = _read_json(folder / "config.json")
    configs = [_read_json(folder / "generation_config.json"), config, config.get("text_config")]
    return ModelFacts(
        end_ids=frozenset(_ids(configs, "eos_token_id")),
        begin_id=next(iter(_ids(configs, "bos_token_id")), None),
        is_encoder_decoder=bool(config.get("is_encoder_decoder")),
    )


def adapter_end_ids(files: Mapping[str, bytes]) -> set[int]:
    """Return an adapter's end ids. A fine-tune often ends its turns with a token of its own."""
    return set(_ids([json.loads(files.get("generation_config.json", b"{}"))], "eos_token_id"))


def _ids(configs: Iterable[Mapping[str, Any] | None], key: str) -> list[int]:
    values = [(config or {}).get(key) for config in configs]
    listed = [i for value in values for i in (value if isinstance(value, list) else [value])]
    return [i for i in listed if isinstance(i, int) and i >= 0]


def _read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}


def load_tokenizer(folder: Path, *, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer, TokenizersBackend

    if (folder / GGUF_INDEX).is_file():  # `AutoTokenizer` would rebuild it to suit the model type
        return TokenizersBackend.from_pretrained(folder)
    # mistral-common's own back end runs no Jinja and reads no special spellings.
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=trust_remote_code, mistral_format=False
        )
    except ValueError as error:
        if not trust_remote_code and "trust_remote_code" in str(error):
            message = "it has code of its own; set TOKENLINE_TRUST_REMOTE_CODE=true to run that"
            raise ValueError(message) from error
        raise
    # Given a config and no vocabulary, transformers makes a tokenizer of special tokens alone.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise ValueError("it has no tokenizer files")
    return tokenizer


def processor_template(folder: Path) -> Source | None:
    """Return the chat template of an image processor that keeps one apart from the tokenizer's.

    A `chat_template.jinja` is shared by both, and the tokenizer has read it already.
    """
    if (folder / "chat_template.jinja").is_file():
        return None
    configs = (_read_json(folder / name) for name in _PROCESSOR_TEMPLATE_FILES)
    return next(filter(None, (config.get("chat_template") for config in configs)), None)


def template_text(data: bytes) -> str:
    """Decode a template's file. Line endings stay, since Jinja reads CRLF as a line feed."""
    return data.decode("utf-8-sig")


def template_texts(source: Source | None) -> set[str]:
    """Return templates for comparison, without the line endings and blanks that editors change."""
    texts = [source] if isinstance(source, str) else (source or {}).values()
    return {text.replace("\r\n", "\n").strip() for text in texts}


def adapter_template(files: Mapping[str, bytes]) -> Source | None:
    if "chat_template.jinja" in files:
        default = template_text(files["chat_template.jinja"])
        named = {Path(name).stem: template_text(files[name]) for name in files if "/" in name}
        return {"default": default} | named if named else default
    for name in ("chat_template.json", "tokenizer_config.json"):
        if source := json.loads(files.get(name, b"{}")).get("chat_template"):
            return source if isinstance(source, str) else {t["name"]: t["template"] for t in source}
    return None


def adapter_tokenizer(files: Mapping[str, bytes], base: Any) -> Any:
    """Load an adapter's tokenizer with the base's class, so that no new code runs; else `base`."""
    from transformers import AutoTokenizer, TokenizersBackend

    if _VOCABULARY_FILES.isdisjoint(files):
        return base
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            is_json = name.endswith(".json")
            Path(folder, Path(name).name).write_bytes(
                data.removeprefix(b"\xef\xbb\xbf") if is_json else data
            )
        # A GGUF's tokenizer is of the plain class, which reads only tokenizer.json.
        is_readable = type(base) is not TokenizersBackend or "tokenizer.json" in files
        reader = type(base) if is_readable else AutoTokenizer
        return reader.from_pretrained(folder, trust_remote_code=False)
