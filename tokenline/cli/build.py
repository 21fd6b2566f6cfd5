"""`tokenline build`: a bento that needs no network to start."""

from typing import Annotated

import typer
from typer import Argument, Option

from tokenline.cli.common import fail
from tokenline.errors import StartupError, first_line, shown
from tokenline.settings import read_settings


def build(
    model: Annotated[str, Argument(help="Hub id or folder.")],
    adapter: Annotated[
        list[str] | None, Option(metavar="NAME=SOURCE", help="A folder or hub id; repeat for more.")
    ] = None,
    backend: Annotated[
        str, Option(help="pytorch (or pt) for a CPU image; vllm for a GPU image.")
    ] = "auto",
    name: Annotated[str, Option(help="The bento's name.")] = "tokenline",
    base_image: Annotated[str | None, Option(help="In place of Python's slim image.")] = None,
    torch_wheel: Annotated[
        str | None, Option(metavar="URL", help="The image's PyTorch, in place of the usual one.")
    ] = None,
) -> None:
    """Build a bento that holds a model and its adapters, and print its tag."""
    from bentoml import Tag

    from tokenline.hosting.bento import Arguments
    from tokenline.hosting.packing import build_bento

    try:
        Tag(name, None)
    except ValueError:
        fail(f"--name {shown(name)} is not up to 63 letters, digits and inner '-', '_' or '.'")
    try:
        settings = read_settings(model=model, backend=backend, adapters=",".join(adapter or ()))
        given = {
            "backend": None if settings.backend == "auto" else settings.backend,
            "base_image": base_image,
            "torch_wheel": torch_wheel,
        }
        arguments = Arguments.model_validate({key: value for key, value in given.items() if value})
        typer.echo(build_bento(settings.model, settings.adapters, arguments, name))
    except (StartupError, OSError) as error:
        fail(str(error) if isinstance(error, StartupError) else first_line(error))
