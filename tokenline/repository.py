"""What a model's repository holds: which files are the model's own, and what kind of thing it is.

`names` lists a folder or a repository on the hub. Only small files are read from `folder`, so all
this is known before any weights are fetched.
"""

import json
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any, Literal

GGUF_INDEX = "gguf.index.json"  # marks a folder that `tokenline.gguf` wrote
NO_WEIGHTS = "it has no *.safetensors or pytorch_model*.bin of its own"
NO_POOLING_GGUF = "it is a GGUF, and embeddings and rerank read only transformers' format"

_SMALL_FILE = re.compile(
    r"[^/]*\.(json|txt|model|model\.v\w+|tiktoken|spm|jinja|py)"
    r"|additional_chat_templates/[^/]*\.jinja"
)
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # in transformers' order of choice
_OTHER_WEIGHTS = re.compile(r"(?!adapter)[^/]*\.safetensors")
_MODULE_FILES = ("config.json", *_WEIGHTS)  # in the subfolder of a sentence-transformers module
# By how the name of the architecture ends.
_OTHER_TASKS = {
    "ForSequenceClassification": "a classifier, reranker or reward model",
    "Classification": "a classifier",
    "ForQuestionAnswering": "an extractive question-answering model",
    "ForMaskedLM": "a masked language model, as embedding models are",
    "ForObjectDetection": "an object detector",
    "ForCTC": "a speech recognizer",
    "WhisperForConditionalGeneration": "a speech recognizer",
}


def list_files(folder: Path) -> list[str]:
    """List the files of a local folder, in those subfolders that can hold a part of the model."""
    paths = [*folder.glob("*"), *folder.glob("additional_chat_templates/*")]
    paths += [path for init in folder.glob("*/__init__.py") for path in init.parent.rglob("*.py")]
    paths += [
        folder / module / name for module in _module_folders(folder) for name in _MODULE_FILES
    ]
    return sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file())


def small_files(names: Collection[str]) -> list[str]:
    """The model's configs, tokenizer, templates and code, without those of its checkpoints."""
    packages = {name.removesuffix("/__init__.py") for name in names if "/__init__.py" in name}
    return [
        name
        for name in names
        if _SMALL_FILE.fullmatch(name) or (name.endswith(".py") and name.split("/")[0] in packages)
    ]


def module_files(folder: Path, names: Collection[str]) -> list[str]:
    """The configs and weights of the modules that follow an embedding model, as in `1_Pooling`."""
    files = []
    for module in _module_folders(folder):
        config, *weights = (f"{module}/{name}" for name in _MODULE_FILES)
        files += [config] if config in names else []
        files += [name for name in weights if name in names][:1]
    return files


def weight_files(folder: Path, names: Collection[str]) -> list[str]:
    """The one set of weights that loading reads. A repository often holds several."""
    if GGUF_INDEX in names:
        parts = _read_object(folder / GGUF_INDEX).get("parts", [])
        return [name for name in names if name in parts]
    choices = [file for name in _WEIGHTS for file in (name, f"{name}.index.json")]
    if chosen := _read_object(folder / "config.json").get("transformers_weights"):
        choices.insert(0, str(chosen))
    for name in choices:
        if name not in names:
            continue
        if not name.endswith(".json"):
            return [name]
        shards = set(map(str, _read_object(folder / name).get("weight_map", {}).values()))
        # An index may be left over from weights that are gone.
        if shards and all(_is_there(shard, folder, names) for shard in shards):
            return sorted(shards)
    # vLLM reads safetensors of any name.
    others = [name for name in names if _OTHER_WEIGHTS.fullmatch(name)]
    return [name for name in others if not name.startswith("consolidated")] or others


def pooling_task(folder: Path) -> Literal["embed", "rerank"] | None:
    """The task of a model whose files say that it embeds texts, or that it scores pairs."""
    saved_as = _read_object(folder / "config_sentence_transformers.json").get("model_type")
    if saved_as == "CrossEncoder":
        return "rerank"
    if any(str(module.get("type")).endswith(".Pooling") for module in _modules(folder)):
        return "embed"
    config = _read_object(folder / "config.json")
    has_one_label = len(config.get("id2label") or ()) == 1 or config.get("num_labels") == 1
    is_classifier = _architecture(config).endswith("ForSequenceClassification")
    return "rerank" if is_classifier and has_one_label else None


def why_not_servable(folder: Path, names: Collection[str]) -> str | None:
    """Why a repository cannot be `MODEL`, which may have any task; None if it may be.

    This and the functions below refuse only what the small files give away. A runner may still
    refuse the model when it loads it.
    """
    if pooling_task(folder):
        return _why_not_a_pooling_model(folder, names)
    return why_not_a_language_model(folder, names)


def why_not_an_embedder(folder: Path, names: Collection[str]) -> str | None:
    """A model with no sentence-transformers files is accepted, and pooled in the default way."""
    if pooling_task(folder) == "rerank":
        return "it is a reranker; name it in TOKENLINE_RERANK_MODEL"
    return _why_not_a_pooling_model(folder, names)


def why_not_a_reranker(folder: Path, names: Collection[str]) -> str | None:
    if pooling_task(folder) == "embed":
        return "it is an embedding model; name it in TOKENLINE_EMBEDDING_MODEL"
    return _why_not_a_pooling_model(folder, names)


def why_not_a_language_model(folder: Path, names: Collection[str]) -> str | None:
    """The reason names what the repository holds instead of a model that generates text."""
    if reason := _why_not_a_model(folder, names):
        return reason
    if pooling_task(folder) == "embed":
        return "it is an embedding model, for sentence-transformers, and does not generate text"
    config = _read_object(folder / "config.json")
    architecture = _architecture(config)
    for ending, kind in _OTHER_TASKS.items():
        if architecture.endswith(ending) and not config.get("is_decoder"):
            return f"it is {kind} ({architecture}), and does not continue text"
    return None


def _why_not_a_pooling_model(folder: Path, names: Collection[str]) -> str | None:
    if GGUF_INDEX in names:
        return NO_POOLING_GGUF
    return _why_not_a_model(folder, names)


def _why_not_a_model(folder: Path, names: Collection[str]) -> str | None:
    has_weights = bool(weight_files(folder, names))
    if "adapter_config.json" in names and not (has_weights and "config.json" in names):
        base = _read_object(folder / "adapter_config.json").get("base_model_name_or_path")
        advice = f"serve its base model, {base}, " if base else "serve its base model, "
        return f"it is an adapter; {advice}and name it in TOKENLINE_ADAPTERS"
    if not has_weights and any(name.endswith(".onnx") for name in names):
        return "its weights are in ONNX files, and tokenline reads transformers' format and GGUF"
    if "model_index.json" in names and "config.json" not in names:
        return "it is a diffusers pipeline"
    if "config.json" not in names:
        return "it has no config.json"
    quantization = _read_object(folder / "config.json").get("quantization")
    if isinstance(quantization, dict) and {"bits", "group_size"} <= quantization.keys():
        return "it is quantized for MLX; serve the model that it was converted from"
    return None


def _architecture(config: dict[str, Any]) -> str:
    return str((config.get("architectures") or [""])[0])


def _modules(folder: Path) -> list[dict[str, Any]]:
    listed = _read_json(folder / "modules.json")
    return [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []


def _module_folders(folder: Path) -> list[str]:
    paths = (PurePosixPath(str(module.get("path") or "")) for module in _modules(folder))
    return [str(path) for path in paths if path.parts and _is_inside(path)]


def _is_inside(path: PurePosixPath) -> bool:
    return not path.is_absolute() and ".." not in path.parts


def _is_there(name: str, folder: Path, names: Collection[str]) -> bool:
    return name in names or (_is_inside(PurePosixPath(name)) and (folder / name).is_file())


def _read_object(path: Path) -> dict[str, Any]:
    value = _read_json(path)
    return value if isinstance(value, dict) else {}


def _read_json(path: Path) -> Any:
    """Return None for a file that cannot be read. Loading the model gives a better error for it."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
