"""Sets llguidance up alike for the sandbox and the runners, and rewords its errors."""

import re
from collections.abc import Collection, Sequence

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from tokenline.errors import UnsupportedError

# The default limits, because vLLM cannot be given others.
LIMITS = LLParserLimits(verbose_errors=False)
NO_VALUE = "no value is valid under it"

_SUBJECTS = {"choice": "list of choices", "regex": "regular expression", "grammar": "grammar"}
_REASONS = {
    r"Unsatisfiable|NoExtension|Regex is empty": NO_VALUE,
    r"row has \d+ items|Too many items": (
        "it leaves too many ways open at once, such as optional properties or alternatives"
    ),
    r"circular references|stack level": "it combines a recursive $ref with other schemas",
    r"recursion limit": "it is nested too deeply",
    r"hex escape|surrogate": "it holds text that is not valid Unicode",
    r"number out of range": "it holds a number that is too large",
}


class _Pieces:
    """A vocabulary in the shape that llguidance reads."""

    bos_token_id = None

    def __init__(self, pieces: Sequence[bytes], special_ids: Collection[int]) -> None:
        self.eos_token_id = len(pieces)
        self.tokens = [*pieces, b"<end>"]
        self.special_token_ids = [*special_ids, self.eos_token_id]

    def __call__(self, text: bytes) -> list[int]:
        """llguidance wants an encoder, but needs it only to force tokens."""
        return []


def make_tokenizer(pieces: Sequence[bytes], special_ids: Collection[int]) -> LLTokenizer:
    """Build llguidance's tokenizer. Its end token is an extra id, as real ones differ by job."""
    wrapper = TokenizerWrapper(_Pieces(pieces, special_ids))
    return LLTokenizer(wrapper, slices=LLTokenizer.json_slices())


def make_matcher(tokenizer: LLTokenizer, lark: str) -> LLMatcher:
    """Return a matcher at the grammar's start. It has an error if the grammar is faulty."""
    matcher = LLMatcher(tokenizer, lark, log_level=0, limits=LIMITS)
    matcher.compute_bitmask()  # some faults show only here
    return matcher


def reason_for(error: str) -> str:
    """Reword llguidance's error, which quotes our generated grammar and may hold a backtrace."""
    headline = error.partition("\n")[0]
    found = (reason for pattern, reason in _REASONS.items() if re.search(pattern, headline))
    return next(found, "it is too large or too complex")


def refusal(reason: str, param: str) -> UnsupportedError:
    return UnsupportedError(f"The {subject(param)} cannot be enforced: {reason}.", param=param)


def subject(param: str) -> str:
    """Say in words what a field such as `guided_regex` or `structured_outputs.regex` holds."""
    return next((name for kind, name in _SUBJECTS.items() if param.endswith(kind)), "JSON schema")
