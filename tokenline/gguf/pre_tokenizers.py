"""The pre-tokenizers of byte-level BPE, which cut text into words. A GGUF only names its own."""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    """What a tokenizer does to text before its merges, and the options that go with that."""

    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    ignore_merges: bool = False  # a word of the vocabulary is one token, whatever the merges
    normalizes_nfc: bool = False  # text is first brought to Unicode's form NFC
    adds_bos: bool = False  # unless the file says otherwise


_CONTRACTION = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = _CONTRACTION + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(number: str, letters: str = r"\p{L}") -> str:
    """Return GPT-4's pattern, with the given patterns for a number and for letters."""
    punctuation = rf" ?[^\s{letters}{_DIGIT}]+[\r\n]*"
    return f"(?i:{_CONTRACTION})|{_LEAD}[{letters}]+|{number}|{punctuation}|{_SPACE}"


def _cased_words(number: str, contraction: str = "") -> str:
    """Return GPT-4o's pattern, in which a capital letter starts a word."""
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{contraction}|{_LEAD}{_UPPER}+{_LOWER}*{contraction}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACE}"


# Each key lists the names that share a pre-tokenizer.
_BY_NAMES = {
    "gpt-2 phi-2 granite-docling trillion mellum": PreTokenizer((_GPT2,)),
    "smollm starcoder refact minerva-7b": PreTokenizer((_DIGIT, _GPT2)),
    "llama3 llama-v3 llama-bpe lfm2": PreTokenizer(
        (_words(_DIGITS),), ignore_merges=True, adds_bos=True
    ),
    "falcon3 midm-2.0": PreTokenizer((_words(_DIGITS),), ignore_merges=True),
    "dbrx smaug-bpe": PreTokenizer((_words(_DIGITS),)),
    "qwen2 deepseek-r1-qwen megrez": PreTokenizer((_words(_DIGIT),), normalizes_nfc=True),
    "qwen35": PreTokenizer((_words(_DIGIT, r"\p{L}\p{M}"),), normalizes_nfc=True),
    "tekken pixtral": PreTokenizer((_cased_words(_DIGIT),), ignore_merges=True, adds_bos=True),
    "gpt-4o": PreTokenizer((_cased_words(_DIGITS, f"(?i:{_CONTRACTION})?"),), ignore_merges=True),
    "deepseek-coder": PreTokenizer(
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
PRE_TOKENIZERS = {name: spec for names, spec in _BY_NAMES.items() for name in names.split()}
