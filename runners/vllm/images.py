"""Images for vLLM: its processor runs here, on one image at a time, and its tower in the engine.

vLLM caches an image's encoding and its prefix under the key that is given with it. Its own cache of
processed images is off: that one must see images in the same order as the engine does.
"""

import asyncio
import hashlib
import logging
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from cachetools import LRUCache
from vllm.exceptions import VLLMValidationError
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.inputs import MultiModalKwargsItems, PlaceholderRange
from vllm.platforms import current_platform
from vllm.utils.jsontree import json_iter_leaves

from tokenline.contract import Image, Job, PreparedImage
from tokenline.errors import first_line

from ..images import NOT_LOADED, bounded_cache, image_positions, refused_by_processor

logger = logging.getLogger("tokenline")

# One thread bounds the memory of decoding, even when requests are cancelled midway.
_decoder = ThreadPoolExecutor(1, "image-decoder")


class _Processed(NamedTuple):
    """What vLLM's processor makes of one image."""

    markup: str
    token_id: int
    num_tokens: int
    inputs: Any  # vLLM's `MultiModalKwargsItem`


def why_vllm_reads_no_images(model: Any) -> str | None:
    """`model` is vLLM's model config. A model whose processor fails is still served for text."""
    if not model.supports_multimodal_inputs:
        return "vLLM runs only the text part of this model"
    if model.is_mm_prefix_lm and current_platform.is_cpu():  # it would be causal, with no warning
        return (
            "vLLM on a CPU lacks this model's bidirectional attention within images "
            "(TOKENLINE_BACKEND=pytorch has it)"
        )
    try:
        _placeholder(MULTIMODAL_REGISTRY.create_processor(model))
    except Exception as error:
        logger.warning("Only text is served, as the processor did not load: %s", first_line(error))
        return NOT_LOADED
    return None


class ImageInputs:
    """Prepares images with an engine's processor, and adds them to prompts."""

    def __init__(self, renderer: Any, cache_bytes: int) -> None:
        """It blocks. Later calls take a renderer too, as a restarted engine has a new one."""
        self._placeholder = _placeholder(renderer.get_mm_processor())
        self._turn = asyncio.Lock()
        self._cache: LRUCache[str, _Processed] = bounded_cache(cache_bytes, _size_bytes)

    async def prepare(self, image: Image, cache_salt: str, renderer: Any) -> PreparedImage:
        processed = await self._processed(image, cache_salt, renderer)
        return PreparedImage(
            image=image,
            placeholder=self._placeholder,
            markup=processed.markup,
            token_id=processed.token_id,
            num_tokens=processed.num_tokens,
        )

    async def prompt_fields(self, job: Job, renderer: Any) -> dict[str, Any]:
        """What turns vLLM's prompt of token ids into one with the job's images."""
        images, salt = [each.image for each in job.images], job.cache_salt
        inputs = [(await self._processed(image, salt, renderer)).inputs for image in images]
        return {
            "type": "multimodal",
            "mm_kwargs": MultiModalKwargsItems({"image": inputs}),
            "mm_hashes": {"image": [_key(image, salt) for image in images]},
            "mm_placeholders": {"image": [_range(each) for each in image_positions(job)]},
        }

    async def _processed(self, image: Image, cache_salt: str, renderer: Any) -> _Processed:
        key = _key(image, cache_salt)
        if key not in self._cache:
            async with self._turn:
                if key not in self._cache:  # another request may have brought it meanwhile
                    self._cache[key] = await self._process(image, key, renderer)
        return self._cache[key]

    async def _process(self, image: Image, key: str, renderer: Any) -> _Processed:
        tokenizer = renderer.get_tokenizer()
        prompt = {
            "prompt_token_ids": tokenizer.encode(self._placeholder, add_special_tokens=False),
            "multi_modal_data": {
                "image": [await asyncio.wrap_future(_decoder.submit(image.decode))]
            },
            "multi_modal_uuids": {"image": [key]},
        }
        try:
            output = await renderer.process_for_engine_async(
                prompt, arrival_time=0, skip_mm_cache=True
            )
        except (ValueError, ZeroDivisionError, VLLMValidationError) as error:
            raise refused_by_processor(error) from error
        ids, [place] = output["prompt_token_ids"], output["mm_placeholders"]["image"]
        token_id = ids[place.extract_embeds_range()[0][0]]
        markup = tokenizer.decode(
            ids, skip_special_tokens=False, clean_up_tokenization_spaces=False
        )
        return _Processed(markup, token_id, ids.count(token_id), output["mm_kwargs"]["image"][0])


def _placeholder(processor: Any) -> str:
    return str(processor.info.get_hf_processor().image_token)


def _key(image: Image, cache_salt: str) -> str:
    return hashlib.sha256(f"{image.digest} {cache_salt}".encode(errors="surrogatepass")).hexdigest()


def _range(positions: list[int]) -> Any:
    """From an image's first token to its last. Markup between its tiles keeps its embeddings."""
    is_embed = torch.zeros(positions[-1] + 1 - positions[0], dtype=torch.bool)
    is_embed[torch.tensor(positions) - positions[0]] = True
    return PlaceholderRange(positions[0], len(is_embed), None if is_embed.all() else is_embed)


def _size_bytes(processed: _Processed) -> int:
    tensors = json_iter_leaves(list(processed.inputs.get_data().values()))
    return len(processed.markup) + sum(getattr(tensor, "nbytes", 0) for tensor in tensors)
