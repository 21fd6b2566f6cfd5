"""A pooling request becomes one job for each input. Any thread may use a codec."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from tokenizers import normalizers

from tokenline.errors import BadRequestError, ContextLengthError
from tokenline.pooling_contract import PoolingJob, Task
from tokenline.pooling_request import PoolingRequest
from tokenline.text import files
from tokenline.text.decode import detokenizer
from tokenline.text.pooling.conventions import Conventions
from tokenline.text.pooling.frame import Frame
from tokenline.text.pooling.template import PoolingTemplate
from tokenline.text.prompt.encoder import Encoder
from tokenline.text.prompt.truncation import Truncation
from tokenline.text.vocabulary import TokenizerVocabulary

_TEXTS_PER_CALL = 64  # each call of the tokenizer gives up the GIL, and then waits for it
_SHORT_CHARS = 4096
_MAX_CHARS_PER_TOKEN = 16  # of a longer text that goes with every input


class PoolingCodec:
    """The tokenizer, the prompts and the length limit of an embedding or rerank model."""

    def __init__(
        self, folder: Path, task: Task, context_length: int, *, trust_remote_code: bool = False
    ) -> None:
        self.conventions = conventions = Conventions.read(folder)
        tokenizer = files.load_tokenizer(folder, trust_remote_code=trust_remote_code)
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        if conventions.is_lower_case:
            _make_lower_case(tokenizer)
        self.max_tokens = min(context_length, conventions.max_tokens or tokenizer.model_max_length)
        self.vocabulary = TokenizerVocabulary(tokenizer)
        self._frame = Frame(tokenizer, num_texts=2 if task == "rerank" else 1)
        self._encoder = Encoder(tokenizer, self.vocabulary)
        self._template = None
        if tokenizer.chat_template and conventions.uses_chat_template is not False:
            self._template = PoolingTemplate(
                tokenizer, self._encoder, conventions, takes_pairs=task == "rerank"
            )

    def encode(self, request: PoolingRequest) -> Iterator[PoolingJob]:
        """Blocks. Of a text that is too long, little more than what fits is tokenized."""
        if not isinstance(request.inputs[0], str):
            return self._encode_ids(request)
        texts = cast(Sequence[str], request.inputs)
        prompt = self.conventions.prompt_for(request)
        if self._template:
            return self._encode_messages(request, self._template, prompt, texts)
        if request.query is None:
            return self._encode_texts(request, prompt, texts)
        return self._encode_pairs(request, prompt, request.query, texts)

    def tokenize(self, text: str, max_tokens: int, *, add_special_tokens: bool) -> list[int]:
        """The ids of a text with no prompt, as far as `max_tokens` of its own."""
        ids = self._some_ids(text, max_tokens, keeps_end=False)
        return self._encoder.with_special_tokens(ids) if add_special_tokens else ids

    def decode(self, ids: Sequence[int], *, keep_special: bool = False) -> str:
        return detokenizer.decode(self.vocabulary, ids, keep_special=keep_special, final=True)

    def _encode_ids(self, request: PoolingRequest) -> Iterator[PoolingJob]:
        room = self._room(request, num_reserved=0)
        for index, ids in enumerate(cast(Sequence[Sequence[int]], request.inputs)):
            if len(ids) > room:
                self._check_may_truncate(request, index)
            yield PoolingJob(token_ids=Truncation(room, request.keeps_end).cut(list(ids)))

    def _encode_texts(
        self, request: PoolingRequest, prompt: str, texts: Sequence[str]
    ) -> Iterator[PoolingJob]:
        room = self._room(request, self._frame.num_special_tokens)
        prompt_ids = self._some_ids(prompt, room, keeps_end=False)
        num_prompt_tokens = self._count_prompt(prompt_ids) if prompt else 0
        if len(prompt_ids) >= room:
            message = f"the prompt leaves none of {room} tokens for the input"
            raise BadRequestError(message, param="instruction" if request.instruction else None)
        _check_repeated(prompt, len(prompt_ids), "the prompt")
        # A text that keeps its end still begins with the prompt.
        joined_prompt, kept_ids = ("", prompt_ids) if request.keeps_end else (prompt, [])
        for index, ids in enumerate(self._each_ids(prompt, texts, room + 1)):
            if len(ids) > room:
                self._check_may_truncate(request, index)
                text = joined_prompt + texts[index]
                ids = kept_ids + self._some_ids(text, room - len(kept_ids), request.keeps_end)
            yield replace(self._frame.around(ids), num_prompt_tokens=num_prompt_tokens)

    def _encode_pairs(
        self, request: PoolingRequest, prompt: str, query: str, documents: Sequence[str]
    ) -> Iterator[PoolingJob]:
        room = self._room(request, self._frame.num_special_tokens)
        max_query_tokens = min(request.max_query_tokens or room + 1, room + 1)
        max_document_tokens = min(request.max_document_tokens or room + 1, room + 1)
        query_ids = self._some_ids(prompt + query, max_query_tokens, keeps_end=False)
        each_ids = self._each_ids("", documents, max_document_tokens, keeps_end=request.keeps_end)
        for index, ids in enumerate(each_ids):
            if len(query_ids) + len(ids) > room:
                self._check_may_truncate(request, index)
            # As in `tokenizers`, the longer of the two is cut first, and keeps an odd token.
            is_query_longer = len(query_ids) > len(ids)
            if min(len(query_ids), len(ids)) > room:  # neither was tokenized to its end
                is_query_longer = len(prompt + query) > len(documents[index])
            half = (room + is_query_longer) // 2
            kept_query = query_ids[: max(room - len(ids), half)]
            kept_document = Truncation(room - len(kept_query), request.keeps_end).cut(ids)
            yield self._frame.around(kept_query, kept_document)

    def _encode_messages(
        self, request: PoolingRequest, template: PoolingTemplate, prompt: str, texts: Sequence[str]
    ) -> Iterator[PoolingJob]:
        closing = template.num_closing_tokens
        room = self._room(request, closing)
        query = []
        if request.query is not None:
            query = [self._some_text(request.query, request.max_query_tokens, keeps_end=False)]
        prompt = self._some_text(prompt, None, keeps_end=False)
        num_repeated = len(template.encode(prompt, *query, ""))
        _check_repeated("".join([prompt, *query]), num_repeated, "the prompt or the query")
        # A text that keeps its end is cut before it is rendered, to what the rest leaves it.
        num_free = max(room + closing - num_repeated, 1)
        for index, whole in enumerate(texts):
            text = self._some_text(whole, request.max_document_tokens, request.keeps_end)
            ids = template.encode(prompt, *query, text)
            if len(ids) > room + closing:
                self._check_may_truncate(request, index)
                if request.keeps_end:
                    ids = template.encode(prompt, *query, self._some_text(text, num_free, True))
                ids = ids[: min(room, len(ids) - closing)] + ids[len(ids) - closing :]
            yield PoolingJob(token_ids=ids)

    def _room(self, request: PoolingRequest, num_reserved: int) -> int:
        """The tokens that an input may have besides the reserved ones."""
        limit = self.max_tokens
        if request.truncate_tokens not in (None, -1):
            limit = min(limit, request.truncate_tokens or 0)
        if limit <= num_reserved:
            raise BadRequestError(
                f"truncate_prompt_tokens is {limit}, but this model adds {num_reserved} tokens "
                "of its own to each input",
                param="truncate_prompt_tokens",
            )
        return limit - num_reserved

    def _check_may_truncate(self, request: PoolingRequest, index: int) -> None:
        if request.truncate_tokens is not None:
            return
        param = f"{request.inputs_param}[{index}]"
        what = param if request.query is None else f"the query with {param}"
        raise ContextLengthError(
            # LiteLLM knows an overflow by these first words.
            f"this model's maximum context length is {self.max_tokens} tokens, but {what} has "
            'more; shorten it, or send "truncate": true',
            param=param,
            prompt_tokens=self.max_tokens + 1,
            context=self.max_tokens,
        )

    def _count_prompt(self, prompt_ids: list[int]) -> int:
        """With the tokens that open an input, and without the one that closes it."""
        ids = self._encoder.with_special_tokens(prompt_ids)
        return len(ids) - (ids[-1] in self.vocabulary.special_ids) if ids else 0

    def _each_ids(
        self, prompt: str, texts: Sequence[str], max_tokens: int, *, keeps_end: bool = False
    ) -> Iterator[list[int]]:
        """`_some_ids` of each text after the prompt. Short ones are tokenized together."""
        truncation = Truncation(max_tokens, keeps_end)
        for start in range(0, len(texts), _TEXTS_PER_CALL):
            batch = [prompt + text for text in texts[start : start + _TEXTS_PER_CALL]]
            if self._backend is not None and max(map(len, batch)) <= _SHORT_CHARS:
                encodings = self._backend.encode_batch_fast(batch, add_special_tokens=False)
                yield from (truncation.cut(encoding.ids) for encoding in encodings)
            else:
                yield from (self._some_ids(text, max_tokens, keeps_end) for text in batch)

    def _some_ids(self, text: str, max_tokens: int, keeps_end: bool) -> list[int]:
        """The first or the last `max_tokens` ids of a text, with no special tokens added."""
        if not text:
            return []
        return Truncation(max_tokens, keeps_end).encode(text, self._encoder.encode, self._encoder)

    def _some_text(self, text: str, max_tokens: int | None, keeps_end: bool) -> str:
        """A text cut to `max_tokens`, and at most to a length that surely overflows the context."""
        limit = min(max_tokens or 2 * self.max_tokens, 2 * self.max_tokens)
        ids = self._some_ids(text, limit + 1, keeps_end)
        if len(ids) <= limit:
            return text
        return self.decode(Truncation(limit, keeps_end).cut(ids), keep_special=True)


def _check_repeated(text: str, num_tokens: int, what: str) -> None:
    """It is tokenized again with each input, and only the limit on tokens bounds that work."""
    if len(text) > max(_SHORT_CHARS, _MAX_CHARS_PER_TOKEN * num_tokens):
        raise BadRequestError(
            f"{what} is mostly filler, such as spaces: {len(text)} characters make only "
            f"{num_tokens} tokens"
        )


def _make_lower_case(tokenizer: Any) -> None:
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        raise ValueError("do_lower_case needs a tokenizer that the tokenizers library runs")
    steps = [normalizers.Lowercase(), backend.normalizer]
    backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
