"""How each byte-level vocabulary cuts text into words. A GGUF gives only the name of its way."""

from typing import NamedTuple


class Split(NamedTuple):
    """What a tokenizer does to text before its merges."""

    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    takes_whole_words: bool = False  # a word of the vocabulary is one token, whatever the merges
    composes: bool = False  # text is first brought to Unicode's form NFC
    adds_bos: bool = False  # unless the file says otherwise


_ENDING = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = _ENDING + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(number: str, letters: str = r"\p{L}") -> str:
    """GPT-4's pattern, and its variants."""
    signs = rf" ?[^\s{letters}{_DIGIT}]+[\r\n]*"
    return f"(?i:{_ENDING})|{_LEAD}[{letters}]+|{number}|{signs}|{_SPACE}"


def _cased_words(number: str, ending: str = "") -> str:
    """GPT-4o's pattern, in which a capital letter starts a word."""
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACE}"


_BY_NAMES = {
    "gpt-2 phi-2 granite-docling trillion mellum": Split((_GPT2,)),
    "smollm starcoder refact minerva-7b": Split((_DIGIT, _GPT2)),
    "llama3 llama-v3 llama-bpe lfm2": Split(
        (_words(_DIGITS),), takes_whole_words=True, adds_bos=True
    ),
    "falcon3 midm-2.0": Split((_words(_DIGITS),), takes_whole_words=True),
    "dbrx smaug-bpe": Split((_words(_DIGITS),)),
    "qwen2 deepseek-r1-qwen megrez": Split((_words(_DIGIT),), composes=True),
    "qwen35": Split((_words(_DIGIT, r"\p{L}\p{M}"),), composes=True),
    "tekken pixtral": Split((_cased_words(_DIGIT),), takes_whole_words=True, adds_bos=True),
    "gpt-4o": Split((_cased_words(_DIGITS, f"(?i:{_ENDING})?"),), takes_whole_words=True),
    "deepseek-coder": Split(
        (
            r"[\r\n]",
            r"\s?\p{L}+",
            r"\s?\p{P}+",
            "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
            _DIGIT,
        )
    ),
}
# By `tokenizer.ggml.pre`.
SPLITS = {name: split for names, split in _BY_NAMES.items() for name in names.split()}
