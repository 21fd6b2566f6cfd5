"""What both runners need for images: a bounded cache, and where each image lies in a prompt."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np
from cachetools import LRUCache

from tokenline.contract import Job, RunnerConfig
from tokenline.errors import BadRequestError, first_line

TEXT_ONLY = "this model reads only text"
NOT_LOADED = "this model's processor or vision tower did not load (the service's log says why)"

Key = TypeVar("Key")
Value = TypeVar("Value")


def why_no_images(config: RunnerConfig) -> str | None:
    """The reason that a model's folder or the settings give. A runner may find another."""
    path = Path(config.model) / "config.json"
    if not (path.is_file() and json.loads(path.read_bytes()).get("vision_config")):
        return TEXT_ONLY
    if not config.max_images:
        return "TOKENLINE_MAX_IMAGES is 0"
    return None


def bounded_cache(max_bytes: int, size_bytes: Callable[[Value], int]) -> LRUCache[Key, Value]:
    """A value that alone exceeds the bound stays until the next, as its request needs it."""
    return LRUCache(max_bytes, getsizeof=lambda value: min(size_bytes(value), max_bytes))


def image_positions(job: Job) -> list[list[int]]:
    """For each of a job's images, the positions in the prompt that take its embeddings."""
    positions = np.flatnonzero(np.asarray(job.prompt_ids) == job.images[0].token_id)
    ends = np.cumsum([image.num_tokens for image in job.images])
    if len(positions) != ends[-1]:
        message = f"the prompt has {len(positions)} image tokens, and its images need {ends[-1]}"
        raise BadRequestError(message, param="messages")
    return [part.tolist() for part in np.split(positions, ends[:-1])]


def refused_by_processor(error: Exception) -> BadRequestError:
    """For an image that the model cannot take, such as one that is far wider than it is high."""
    cause = first_line(error.__cause__ or error)[:200]
    return BadRequestError(f"the model cannot take this image ({cause})", code="invalid_image")
