"""Tells a misspelt field from another server's own."""

from collections.abc import Iterable

_LONGEST_NAME = 40
# Real fields of OpenRouter, LiteLLM and others that are one letter from one of ours.
_REAL_FIELDS = {"top_a", "top_n", "min_k", "mode", "models", "speed", "steps", "stream_id"}
_SYNONYMS = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens"}  # in transformers


def intended_field(name: str, fields: Iterable[str]) -> str | None:
    """The field that `name` differs from in case, separators or one edit; two if it is long."""
    if name in _REAL_FIELDS or len(name) > _LONGEST_NAME:
        return None
    given = _letters(_SYNONYMS.get(name, name))
    candidates = {_letters(field): field for field in fields}
    for edits, least_length in ((0, 1), (1, 4), (2, 10)):
        for letters, field in candidates.items():
            if len(letters) >= least_length and _is_within(given, letters, edits):
                return field
    return None


def _letters(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "").replace(" ", "")


def _is_within(a: str, b: str, edits: int) -> bool:
    """An edit is a letter that is added, lost, wrong, or swapped with the next."""
    if not edits or abs(len(a) - len(b)) > edits:
        return a == b
    while a and b and a[0] == b[0]:
        a, b = a[1:], b[1:]
    rests = [(a[1:], b), (a, b[1:]), (a[1:], b[1:])]
    if a[:2] == b[1::-1]:
        rests.append((a[2:], b[2:]))
    return any(_is_within(*rest, edits - 1) for rest in rests)
