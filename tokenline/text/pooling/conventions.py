"""What a model's sentence-transformers files say of its inputs and of its scores."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tokenline.errors import BadRequestError, shown
from tokenline.pooling_request import PoolingRequest

# For each `input_type` of the hosted APIs, the names that models give to such a prompt.
_QUERY = ("query", "search_query")
_DOCUMENT = ("document", "passage", "corpus", "search_document")
INPUT_TYPES = {
    "query": _QUERY,
    "search_query": _QUERY,
    "document": _DOCUMENT,
    "passage": _DOCUMENT,
    "search_document": _DOCUMENT,
    "classification": ("classification", "Classification"),
    "clustering": ("clustering", "Clustering"),
}


@dataclass(frozen=True, kw_only=True)
class Conventions:
    """How a model expects to be called. A model with no such files has the defaults."""

    prompts: Mapping[str, str]
    default_prompt: str
    max_tokens: int | None
    is_lower_case: bool
    dimensions: int | None  # that embeddings are cut to, unless a request says otherwise
    activation: str  # of a reranker's score: the name of a class in `torch.nn`
    uses_chat_template: bool | None  # None is whenever the tokenizer has one
    has_content_parts: bool  # the template takes a message's content as a list of parts
    template_arguments: Mapping[str, Any]

    @classmethod
    def read(cls, folder: Path) -> Self:
        model = _read_json(folder / "config_sentence_transformers.json")
        # Early releases named this file after the architecture.
        module_files = [
            folder / "sentence_bert_config.json",
            *folder.glob("sentence_*_config.json"),
        ]
        module = next(filter(None, map(_read_json, module_files)), {})
        prompts = {"query": "", "document": ""}
        prompts |= {name: text or "" for name, text in (model.get("prompts") or {}).items()}
        if (default := model.get("default_prompt_name")) and default not in prompts:
            raise ValueError(f"its default_prompt_name, {shown(default)}, is none of its prompts")
        messages = module.get("modality_config", {}).get("message")
        arguments = (module.get("processing_kwargs") or {}).get("chat_template", {})
        return cls(
            prompts=prompts,
            default_prompt=prompts[default] if default else "",
            max_tokens=module.get("max_seq_length"),
            is_lower_case=bool(module.get("do_lower_case")),
            dimensions=model.get("truncate_dim"),
            activation=_activation(model, _read_json(folder / "config.json")),
            uses_chat_template=bool(messages) if (folder / "modules.json").is_file() else None,
            has_content_parts=bool(messages) and messages.get("format") == "structured",
            template_arguments=arguments,
        )

    def prompt_for(self, request: PoolingRequest) -> str:
        """The text that goes before each input, or before a reranker's query."""
        if request.instruction is not None:
            return request.instruction
        if request.input_type is not None:
            prompts = (self.prompts.get(name) for name in INPUT_TYPES[request.input_type])
            return next(filter(None, prompts), "")
        if request.prompt_name is None:
            return self.default_prompt
        if request.prompt_name not in self.prompts:
            raise BadRequestError(
                f"prompt_name is {shown(request.prompt_name)}, but this model's prompts are "
                f"{', '.join(self.prompts)}",
                param="prompt_name",
            )
        return self.prompts[request.prompt_name]


def _activation(model: Mapping[str, Any], config: Mapping[str, Any]) -> str:
    """Each release of sentence-transformers has saved it in a place of its own. Newest first."""
    paths = (
        model.get("activation_fn"),
        (config.get("sentence_transformers") or {}).get("activation_fn"),
        config.get("sbert_ce_default_activation_function"),
    )
    path: str = next(filter(None, paths), "torch.nn.Sigmoid")
    return path.rpartition(".")[2] if path.startswith("torch.") else path


def _read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}
