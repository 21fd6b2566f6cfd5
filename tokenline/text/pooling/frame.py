"""The special tokens that a tokenizer puts around one text, or around a pair."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tokenline.pooling_contract import PoolingJob


@dataclass(frozen=True)
class _Slot:
    token_id: int | None  # None stands for the next text
    type_id: int


class Frame:
    """A pattern such as `[CLS] text [SEP] text [SEP]`, learnt by tokenizing an example.

    With it, texts are tokenized and cut one by one, and a query only once for all its documents.
    """

    def __init__(self, tokenizer: Any, num_texts: int) -> None:
        example = tokenizer(*["a"] * num_texts, return_special_tokens_mask=True)
        ids, is_special = example["input_ids"], example["special_tokens_mask"]
        self._has_types = "token_type_ids" in example
        type_ids = example.get("token_type_ids", [0] * len(ids))
        self.num_special_tokens: int = sum(is_special)
        tokens_per_text = (len(ids) - self.num_special_tokens) // num_texts
        self._slots: list[_Slot] = []
        place = 0
        while place < len(ids):
            self._slots.append(_Slot(ids[place] if is_special[place] else None, type_ids[place]))
            place += 1 if is_special[place] else tokens_per_text

    def around(self, *texts: Sequence[int]) -> PoolingJob:
        remaining = iter(texts)
        token_ids: list[int] = []
        type_ids: list[int] = []
        for slot in self._slots:
            ids = next(remaining) if slot.token_id is None else [slot.token_id]
            token_ids += ids
            type_ids += [slot.type_id] * len(ids)
        has_types = self._has_types and any(type_ids)
        return PoolingJob(token_ids=token_ids, type_ids=type_ids if has_types else ())
