"""Which models the settings ask for: at most one to generate, one to embed and one to rerank."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from tokenline import repository
from tokenline.errors import BadRequestError, StartupError, shown
from tokenline.hub import Role, model_folder
from tokenline.settings import PREFIX, Settings

ModelTask = Literal["generate", "embed", "rerank"]

KINDS: dict[ModelTask, str] = {
    "generate": "language model",
    "embed": "embedding model",
    "rerank": "rerank model",
}
_ROUTES: dict[ModelTask, str] = {
    "generate": "/v1/chat/completions",
    "embed": "/v1/embeddings",
    "rerank": "/v1/rerank",
}


class ModelSettings(NamedTuple):
    """The two settings that give one model: where it comes from, and what clients call it."""

    source: str
    name: str

    @property
    def variable(self) -> str:
        return PREFIX + self.source.upper()


MODEL_SETTINGS: dict[ModelTask, ModelSettings] = {
    "generate": ModelSettings("model", "served_model_name"),
    "embed": ModelSettings("embedding_model", "embedding_model_name"),
    "rerank": ModelSettings("rerank_model", "rerank_model_name"),
}


@dataclass(frozen=True)
class ServedModel:
    """A model on this machine, and the names that requests know it by."""

    task: ModelTask
    folder: Path
    names: list[str]  # its own, and then its aliases
    settings: ModelSettings  # those of `MODEL` for the main model, whatever its task

    @property
    def name(self) -> str:
        return self.names[0]


class Catalog:
    """The service's models by task. `MODEL` comes first, and its files say what its task is."""

    def __init__(self, settings: Settings) -> None:
        """Blocks while it downloads the models. Raises `StartupError`."""
        self.main = _main_model(settings)
        self.models = {self.main.task: self.main}
        self._add_pooling_model(settings, "embed")
        self._add_pooling_model(settings, "rerank")
        for name in settings.adapters:
            if self.named(name):
                raise StartupError(f"TOKENLINE_ADAPTERS: {shown(name)} is the model's name")

    def named(self, name: str | None) -> ServedModel | None:
        return next((model for model in self.models.values() if name in model.names), None)

    def model_for(self, task: ModelTask, name: str | None = None) -> ServedModel:
        """The task's model. Refuses a request if there is none, or if `name` is another task's."""
        if (model := self.models.get(task)) is None:
            served = " and ".join(f"POST {_ROUTES[each]}" for each in self.models)
            raise wrong_task(
                f"this service has no {KINDS[task]} ({MODEL_SETTINGS[task].variable}); "
                f"it serves {served}"
            )
        if name not in model.names and (other := self.named(name)):
            raise wrong_task(
                f"{shown(name)} is the {KINDS[other.task]}, for POST {_ROUTES[other.task]}; "
                f"the {KINDS[task]} is {shown(model.name)}"
            )
        return model

    def _add_pooling_model(self, settings: Settings, task: Literal["embed", "rerank"]) -> None:
        given_by = MODEL_SETTINGS[task]
        if not (source := getattr(settings, given_by.source)):
            return
        if task in self.models:
            message = f"{given_by.variable} is set, but TOKENLINE_MODEL is the {KINDS[task]}"
            raise StartupError(message)
        name = getattr(settings, given_by.name) or source
        if other := self.named(name):
            raise StartupError(
                f"the {KINDS[task]} and the {KINDS[other.task]} are both named {shown(name)}; "
                f"give one another name, as with {PREFIX}{given_by.name.upper()}"
            )
        why_not = {"embed": repository.why_not_an_embedder, "rerank": repository.why_not_a_reranker}
        folder = model_folder(source, Role(given_by.variable, why_not[task], takes_gguf=False))
        self.models[task] = ServedModel(task, folder, [name], given_by)


def wrong_task(message: str) -> BadRequestError:
    """The error for a request that goes to a model of another kind."""
    return BadRequestError(message, param="model", code="wrong_task")


def _main_model(settings: Settings) -> ServedModel:
    given_by = MODEL_SETTINGS["generate"]
    folder = model_folder(settings.model, Role(given_by.variable, repository.why_not_servable))
    task: ModelTask = repository.pooling_task(folder) or "generate"
    if task != "generate":
        _refuse_language_settings(settings, task)
    return ServedModel(task, folder, settings.model_names, given_by)


def _refuse_language_settings(settings: Settings, task: ModelTask) -> None:
    """These would seem to change `MODEL`, but only a language model can honour them."""
    is_set = {
        "DRAFT_MODEL": settings.draft_model,
        "CHAT_TEMPLATE": settings.chat_template,
        "QUANTIZATION": settings.quantization not in ("auto", "none"),
    }
    for name, given in is_set.items():
        if given:
            raise StartupError(f"{PREFIX}{name} is set, but TOKENLINE_MODEL is the {KINDS[task]}")
