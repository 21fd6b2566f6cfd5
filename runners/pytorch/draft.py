"""Loads the model of `TOKENLINE_DRAFT_MODEL`, or says in one line why it cannot draft."""

import dataclasses
from collections.abc import Callable

from tokenline.contract import RunnerConfig
from tokenline.errors import StartupError, first_line

from .model import Model

SETTING = "TOKENLINE_DRAFT_MODEL"
# Models of one family may differ in their special tokens and their padding, but in little else.
MOST_EXTRA_TOKENS = 0.02


def draft_config(config: RunnerConfig) -> RunnerConfig:
    """The settings for the draft model. Raises `StartupError` if its vocabulary is another."""
    assert config.draft_model
    own, draft = (_vocabulary(folder, config) for folder in (config.model, config.draft_model))
    num_differing = sum(own[id_] != draft[id_] for id_ in own.keys() & draft.keys())
    if num_differing or len(own.keys() ^ draft.keys()) > MOST_EXTRA_TOKENS * len(own):
        raise StartupError(
            f"{SETTING} has another vocabulary than the model: {len(draft):,} tokens against "
            f"{len(own):,}, and {num_differing:,} ids stand for other text"
        )
    return dataclasses.replace(
        config,
        model=config.draft_model,
        draft_model=None,
        max_model_len=None,
        quantization=None,
        device_map=None,
        uses_adapters=False,  # or on a GPU it would take memory for their slots
    )


def load_draft(model: Model, config: RunnerConfig, load: Callable[[RunnerConfig], Model]) -> Model:
    """Load the draft model with the settings from `draft_config`, or raise `StartupError`."""
    if not _can_drop_tokens(model):
        raise StartupError(f"{SETTING} is of no use here: the model cannot take a token back")
    try:
        draft = load(config)
    except StartupError as error:
        raise StartupError(f"{SETTING}: {first_line(error)}") from None
    if not _can_drop_tokens(draft):
        draft.close()
        raise StartupError(f"{SETTING} cannot take a token back, which a draft model must")
    return draft


def _can_drop_tokens(model: Model) -> bool:
    return model.paged and not model.cache.state_bytes


def _vocabulary(folder: str, config: RunnerConfig) -> dict[int, str]:
    """By id, without added tokens."""
    from transformers import AutoTokenizer  # takes seconds to import

    try:
        tokenizer = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=config.trust_remote_code
        )
    except Exception as error:
        raise StartupError(
            f"{SETTING}: the tokenizer in {folder} did not load: {first_line(error)}"
        ) from None
    added = tokenizer.added_tokens_decoder
    return {id_: token for token, id_ in tokenizer.get_vocab().items() if id_ not in added}
