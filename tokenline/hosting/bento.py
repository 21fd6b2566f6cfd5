"""What a bento is built with: its image, and the models and settings that it starts with.

BentoML saves the `--arg` values of a build in the bento, and hands them back when it is served.
"""

import os
import sys
import tomllib
from typing import Literal

import bentoml
from pydantic import BaseModel, ConfigDict

from tokenline.catalog import MODEL_SETTINGS
from tokenline.layout import PROJECT
from tokenline.pooling_contract import Task
from tokenline.settings import PREFIX, read_settings

# The image's packages are installed by uv, which then takes PyTorch from its makers' CPU index.
_WITHOUT_CUDA = "mkdir -p ~/.config/uv && echo 'pip.torch-backend = \"cpu\"' > ~/.config/uv/uv.toml"
# Triton, which both runners use on a GPU, calls a C compiler at run time.
_FOR_GPU = (
    "apt-get update && apt-get install --yes --no-install-recommends build-essential libnuma1"
    " && rm -rf /var/lib/apt/lists/*"
)


class StoredModel(BaseModel):
    """An embedding or rerank model in BentoML's model store."""

    name: str  # the source that it was built from, which is its name for clients by default
    tag: str


class Arguments(BaseModel):
    """The `--arg` values of a build."""

    model_config = ConfigDict(extra="forbid")

    backend: Literal["pytorch", "vllm"] | None = None
    base_image: str = f"python:{sys.version_info.major}.{sys.version_info.minor}-slim"
    torch_wheel: str | None = None  # a URL

    # Written by `tokenline build`.
    model_name: str = ""
    model_tag: str | None = None
    adapter_tags: dict[str, str] = {}
    pooling_models: dict[Task, StoredModel] = {}  # those beside `MODEL`
    draft_tag: str | None = None
    template_tag: str | None = None
    template_file: str = ""
    settings: dict[str, str] = {}  # as their variables would hold them
    packages: list[str] = []
    locked_packages: list[str] = []  # all that the image has, each at one version

    @property
    def is_for_gpu(self) -> bool:
        return self.backend == "vllm" or "cuda" in self.settings.get("device", "").lower()

    def stored_tags(self) -> list[str]:
        """The entries of the model store that the bento needs."""
        tags = [self.draft_tag, self.model_tag, self.template_tag, *self.adapter_tags.values()]
        tags += [model.tag for model in self.pooling_models.values()]
        return list(dict.fromkeys(filter(None, tags)))

    def requirements(self) -> list[str]:
        """The Python packages that the image needs."""
        project = tomllib.loads((PROJECT / "pyproject.toml").read_text("utf-8"))["project"]
        packages = [*project["dependencies"], *self.packages]
        if self.backend == "vllm":
            packages += project["optional-dependencies"]["vllm"]
        if self.torch_wheel:
            packages.append(f"torch @ {self.torch_wheel}")
        return packages


def image() -> bentoml.images.Image:
    """Describe the container image that `bentoml containerize` makes of this bento."""
    arguments = bentoml.use_arguments(Arguments)
    return bentoml.images.Image(
        base_image=arguments.base_image,
        distro="",  # naming one adds a compiler and git
        commands=[_FOR_GPU if arguments.is_for_gpu else _WITHOUT_CUDA],
        # BentoML's lock would pin the building machine's torch, and name its registries.
        lock_python_packages=False,
    ).python_packages(*arguments.locked_packages or arguments.requirements())


def export_defaults() -> None:
    """Turn what the bento was built with into variables, except where the operator has chosen."""
    arguments = bentoml.use_arguments(Arguments)
    chosen = read_settings().model_fields_set
    stored: dict[str, str] = {}
    optional = dict(arguments.settings)
    # The adapters, the draft model and the template suit only the model that they were built with.
    if arguments.model_tag and "model" not in chosen:
        stored["model"] = _folder(arguments.model_tag)
        stored["served_model_name"] = arguments.model_name
        stored["adapters"] = ",".join(
            f"{name}={_folder(tag)}" for name, tag in arguments.adapter_tags.items()
        )
        if arguments.draft_tag:
            optional["draft_model"] = _folder(arguments.draft_tag)
        if arguments.template_tag:
            folder = _folder(arguments.template_tag)
            optional["chat_template"] = f"{folder}/{arguments.template_file}"
    for task, model in arguments.pooling_models.items():
        given_by = MODEL_SETTINGS[task]
        if given_by.source not in chosen:
            optional[given_by.source] = _folder(model.tag)
            stored[given_by.name] = model.name
    # An empty variable counts as unset elsewhere. Here it switches an optional setting off.
    variables = {name.upper() for name in os.environ}
    optional = {name: v for name, v in optional.items() if PREFIX + name.upper() not in variables}
    for name, value in ({"backend": arguments.backend} | stored | optional).items():
        if value and name not in chosen:
            os.environ[PREFIX + name.upper()] = value


def _folder(tag: str) -> str:
    return str(bentoml.models.get(tag).path)
