"""What a bento is built with: its image, and the stored models that it serves by default.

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
# Triton, which vLLM runs on, calls a C compiler at run time.
_FOR_VLLM = (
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


def image() -> bentoml.images.Image:
    """For a CPU, unless the bento is built for vLLM."""
    arguments = bentoml.use_arguments(Arguments)
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text("utf-8"))["project"]
    packages = project["dependencies"]
    if arguments.backend == "vllm":
        packages += project["optional-dependencies"]["vllm"]
    if arguments.torch_wheel:
        packages.append(f"torch @ {arguments.torch_wheel}")
    return bentoml.images.Image(
        base_image=arguments.base_image,
        distro="",  # naming one adds a compiler and git
        commands=[_FOR_VLLM if arguments.backend == "vllm" else _WITHOUT_CUDA],
        lock_python_packages=False,  # a lock would pin the torch that suits the building machine
    ).python_packages(*packages)


def export_defaults() -> None:
    """Set the variables that the operator has not. Stored adapters go with the stored model."""
    arguments = bentoml.use_arguments(Arguments)
    chosen = read_settings().model_fields_set
    defaults: dict[str, str | None] = {"backend": arguments.backend}
    if arguments.model_tag and "model" not in chosen:
        defaults["model"] = _folder(arguments.model_tag)
        defaults["served_model_name"] = arguments.model_name
        defaults["adapters"] = ",".join(
            f"{name}={_folder(tag)}" for name, tag in arguments.adapter_tags.items()
        )
    for name, value in defaults.items():
        if value and name not in chosen:
            os.environ[PREFIX + name.upper()] = value


def _folder(tag: str) -> str:
    return str(bentoml.models.get(tag).path)
