"""Prepares and encodes images on two threads of their own, and caches the results.

The model's thread never waits for an image: a job joins its queue only once all are encoded.
"""

import asyncio
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import NamedTuple

import torch
from cachetools import LRUCache
from torch import Tensor

from tokenline.contract import Adapter, Image, Job, PreparedImage
from tokenline.errors import AdapterError, UnavailableError, UnsupportedError

from ...images import bounded_cache, image_positions
from ..prompt_images import ImageAttention, ImageTokens, PromptImages
from .processor import Processed, Processor
from .tower import Encoding, Tower

MARKUP_CACHE_BYTES = 16 << 20


class _Key(NamedTuple):
    salt: str
    digest: str
    adapter: str | None = None  # one that changes the tower


class _Markup(NamedTuple):
    text: str
    num_tokens: int


class ImageEncoder:
    """Gives a job the embeddings of its images. `close` ends its threads."""

    def __init__(
        self,
        processor: Processor,
        tower: Tower,
        attention: ImageAttention,
        cache_bytes: int,
    ) -> None:
        # The most tokens of an image that must run in one step.
        self.longest_bidirectional_run = (
            0 if attention is ImageAttention.CAUSAL else processor.gemma_tokens
        )
        self.is_model_busy: Callable[[], bool] = lambda: False
        self._processor = processor
        self._tower = tower
        self._attention = attention
        self._refusals: dict[str | None, str] = {}  # of adapters that do not fit the tower
        self._lock = threading.Lock()  # guards the caches
        self._markups: LRUCache[_Key, _Markup] = bounded_cache(
            MARKUP_CACHE_BYTES, lambda markup: len(markup.text)
        )
        # Pixels wait here for the tower. In one cache with encodings, they would crowd those out.
        self._inputs: LRUCache[_Key, Mapping[str, Tensor]] = bounded_cache(
            cache_bytes // 2, lambda inputs: sum(tensor.nbytes for tensor in inputs.values())
        )
        self._encodings: LRUCache[_Key, Encoding] = bounded_cache(
            cache_bytes // 2, lambda encoding: encoding.features.nbytes
        )
        self._num_cores = torch.get_num_threads()
        self._processor_thread = ThreadPoolExecutor(1, "image-processor")
        self._tower_thread = ThreadPoolExecutor(1, "vision-tower")
        self._is_closed = False
        self._unwanted = threading.Event()  # of the image that the tower is at
        tower.call_before_each_module(self._between_modules)

    def close(self) -> None:
        self._is_closed = True
        self._processor_thread.shutdown(wait=False)
        self._tower_thread.shutdown(wait=False)

    def load_adapter(self, adapter: Adapter) -> int:
        """Returns the bytes that it takes here. One that does not fit can still serve text."""
        try:
            return self._tower.load_adapter(adapter)
        except AdapterError as error:
            self._refusals[adapter.digest] = error.message
            return 0

    def unload_adapter(self, digest: str) -> None:
        self._refusals.pop(digest, None)
        self._tower.unload_adapter(digest)

    def check(self, job: Job) -> None:
        if reason := self._refusals.get(job.adapter):
            raise UnsupportedError(f"This adapter cannot read images: {reason}", param="model")
        image_positions(job)

    async def prepare(self, image: Image, cache_salt: str) -> PreparedImage:
        key = _Key(cache_salt, image.digest)
        with self._lock:
            markup = self._markups.get(key)
        if markup is None:
            processed = await asyncio.wrap_future(
                self._processor_thread.submit(self._process, image, key)
            )
            markup = _Markup(processed.markup, processed.num_tokens)
        return PreparedImage(
            image=image,
            placeholder=self._processor.placeholder,
            markup=markup.text,
            token_id=self._processor.token_id,
            num_tokens=markup.num_tokens,
        )

    async def encode(self, job: Job) -> PromptImages:
        """One image at a time, so that jobs take turns at the tower."""
        adapter = job.adapter if self._tower.is_changed_by(job.adapter) else None
        runs: list[ImageTokens] = []
        for prepared, positions in zip(job.images, image_positions(job), strict=True):
            image = prepared.image
            encoding = await self._encoding(image, _Key(job.cache_salt, image.digest, adapter))
            if len(encoding.features) != len(positions):
                raise ValueError("the vision tower and the processor count other tokens")
            runs += [
                ImageTokens(start, part, image.digest, encoding.grid_width, self._attention)
                for start, part in _split_at_gaps(positions, encoding.features)
            ]
        return PromptImages(runs)

    async def _encoding(self, image: Image, key: _Key) -> Encoding:
        with self._lock:
            encoding = self._encodings.get(key)
        if encoding is not None:
            return encoding
        unwanted = threading.Event()
        try:
            return await asyncio.wrap_future(
                self._tower_thread.submit(self._encode, image, key, unwanted)
            )
        finally:
            unwanted.set()

    # What follows runs on the two threads.

    def _process(self, image: Image, key: _Key) -> Processed:
        self._raise_if_closed()
        with self._lock:  # another request may have brought it meanwhile
            markup, inputs = self._markups.get(key), self._inputs.get(key)
        if markup and inputs:
            return Processed(*markup, inputs)
        processed = self._processor.process(image.decode())
        with self._lock:
            self._markups[key] = _Markup(processed.markup, processed.num_tokens)
            self._inputs[key] = processed.inputs
        return processed

    def _encode(self, image: Image, key: _Key, unwanted: threading.Event) -> Encoding:
        self._raise_if_closed()
        plain_key = key._replace(adapter=None)
        with self._lock:
            encoding, inputs = self._encodings.get(key), self._inputs.get(plain_key)
        if encoding is not None:  # for another choice of the same request, say
            return encoding
        if inputs is None:
            inputs = self._processor_thread.submit(self._process, image, plain_key).result().inputs
        self._unwanted = unwanted
        try:
            encoding = self._tower.encode(inputs, key.adapter)
        finally:
            torch.set_num_threads(self._num_cores)  # new threads begin with the latest count
        with self._lock:
            self._encodings[key] = encoding
            self._inputs.pop(plain_key, None)
        return encoding

    def _between_modules(self) -> None:
        """Give up an image that nobody waits for, and leave half of the cores to running jobs."""
        self._raise_if_closed()
        if self._unwanted.is_set():
            raise CancelledError
        count = max(1, self._num_cores // 2) if self.is_model_busy() else self._num_cores
        if count != torch.get_num_threads():
            torch.set_num_threads(count)

    def _raise_if_closed(self) -> None:
        if self._is_closed:
            raise UnavailableError("The model has stopped.")


def _split_at_gaps(positions: list[int], features: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Each run of neighbouring positions: its first, and its rows of `features`."""
    first = 0
    for end in range(1, len(positions) + 1):
        if end == len(positions) or positions[end] != positions[end - 1] + 1:
            yield positions[first], features[first:end]
            first = end
