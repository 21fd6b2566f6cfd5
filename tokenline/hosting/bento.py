"""What a bento is built with: its image, and the models and settings that it starts with.

BentoML saves the `--arg` values of a build in the bento, and hands them back when it is served.
"""

import os
import sys
import tomllib
from typing import Literal

import bentoml
from pydantic import BaseModel, ConfigDict

from tokenline.layout import PROJECT
from tokenline.settings import PREFIX, read_settings

# The image's packages are installed by uv, which then takes PyTorch from its makers' CPU index.
_WITHOUT_CUDA = "mkdir -p ~/.config/uv && echo 'pip.torch-backend = \"cpu\"' > ~/.config/uv/uv.toml"
# Triton, which both runners use on a GPU, calls a C compiler at run time.
_FOR_GPU = (
    "apt-get update && apt-get install --yes --no-install-recommends build-essential libnuma1"
    " && rm -rf /var/lib/apt/lists/*"
)


class Arguments(BaseModel):
    model_config = ConfigDict(extra="forbid")

    backend: Literal["pytorch", "vllm"] | None = None
    base_image: str = f"python:{sys.version_info.major}.{sys.version_info.minor}-slim"
    torch_wheel: str | None = None  # a URL

    # Written by `tokenline build`.
    model_name: str = ""
    model_tag: str | None = None
    adapter_tags: dict[str, str] = {}
    draft_tag: str | None = None
    template_tag: str | None = None
    template_file: str = ""
    settings: dict[str, str] = {}  # as their variables would hold them
    packages: list[str] = []
    locked_packages: list[str] = []  # all that the image has, each at one version

    @property
    def is_for_gpu(self) -> bool:
        return self.backend == "vllm" or "cuda" in self.settings.get("device", "").lower()

    def requirements(self) -> list[str]:
        project = tomllib.loads((PROJECT / "pyproject.toml").read_text("utf-8"))["project"]
        packages = [*project["dependencies"], *self.packages]
        if self.backend == "vllm":
            packages += project["optional-dependencies"]["vllm"]
        if self.torch_wheel:
            packages.append(f"torch @ {self.torch_wheel}")
        return packages


def image() -> bentoml.images.Image:
    arguments = bentoml.use_arguments(Arguments)
    return bentoml.images.Image(
        base_image=arguments.base_image,
        distro="",  # naming one adds a compiler and git
        commands=[_FOR_GPU if arguments.is_for_gpu else _WITHOUT_CUDA],
        # BentoML's lock would pin the building machine's torch, and name its registries.
        lock_python_packages=False,
    ).python_packages(*arguments.locked_packages or arguments.requirements())


def export_defaults() -> None:
    """Set the variables that the operator has not. What is stored goes with the stored model."""
    arguments = bentoml.use_arguments(Arguments)
    chosen = read_settings().model_fields_set
    with_model: dict[str, str] = {}
    fixed = dict(arguments.settings)
    if arguments.model_tag and "model" not in chosen:
        with_model["model"] = _folder(arguments.model_tag)
        with_model["served_model_name"] = arguments.model_name
        with_model["adapters"] = ",".join(
            f"{name}={_folder(tag)}" for name, tag in arguments.adapter_tags.items()
        )
        if arguments.draft_tag:
            fixed["draft_model"] = _folder(arguments.draft_tag)
        if arguments.template_tag:
            fixed["chat_template"] = f"{_folder(arguments.template_tag)}/{arguments.template_file}"
    # An empty variable is the only way to take back a setting whose default is to have none.
    variables = {name.upper() for name in os.environ}
    fixed = {name: v for name, v in fixed.items() if PREFIX + name.upper() not in variables}
    for name, value in ({"backend": arguments.backend} | with_model | fixed).items():
        if value and name not in chosen:
            os.environ[PREFIX + name.upper()] = value


def _folder(tag: str) -> str:
    return str(bentoml.models.get(tag).path)
