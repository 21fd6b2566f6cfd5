"""`tokenline build`: a bento that needs no network to start."""

from typing import Annotated, Any
from urllib.parse import urlsplit

import typer
from typer import Argument, Option

from tokenline.cli.common import fail
from tokenline.cli.flags import Adapters, add_setting_flags, given_settings
from tokenline.errors import StartupError, first_line, shown
from tokenline.settings import PREFIX, Settings, read_settings

_KEYS = ("api_key", "admin_key", "keys_file")
# These name files on the machine that builds. The bento gets copies of them instead.
_STORED = ("adapters", "draft_model", "embedding_model", "rerank_model", "chat_template")


def build(
    model: Annotated[str, Argument(help="Hub id, folder or GGUF file.")],
    adapter: Adapters = None,
    backend: Annotated[
        str, Option(help="pytorch (or pt), or vllm. With vllm or --device cuda, a GPU image.")
    ] = "auto",
    name: Annotated[str, Option(help="The bento's name.")] = "tokenline",
    package: Annotated[
        list[str] | None,
        Option(metavar="REQUIREMENT", help="A Python package for the image; repeat for more."),
    ] = None,
    lock: Annotated[
        bool, Option("--lock", help="Fix the version of every Python package of the image now.")
    ] = False,
    base_image: Annotated[str | None, Option(help="In place of Python's slim image.")] = None,
    torch_wheel: Annotated[
        str | None, Option(metavar="URL", help="The image's PyTorch, in place of the usual one.")
    ] = None,
    **flags: Any,
) -> None:
    """Build a bento that holds the models, their adapters and these settings, and print its tag."""
    from bentoml import Tag

    from tokenline.hosting.bento import Arguments
    from tokenline.hosting.packing import build_bento, lock_packages

    try:
        Tag(name, None)
    except ValueError:
        fail(f"--name {shown(name)} is not up to 63 letters, digits and inner '-', '_' or '.'")
    fixed = {key: str(value) for key, value in given_settings(flags, adapter).items()}
    try:
        settings = _settings_from_flags(model, backend, fixed)
        for stored in _STORED:
            fixed.pop(stored, None)
        given = {
            "backend": None if settings.backend == "auto" else settings.backend,
            "base_image": base_image,
            "torch_wheel": torch_wheel,
            "packages": list(map(_checked_package, package or ())),
            "settings": fixed,
        }
        arguments = Arguments.model_validate({key: value for key, value in given.items() if value})
        if lock:
            arguments.locked_packages = lock_packages(arguments)
        typer.echo(build_bento(settings, arguments, name))
    except (StartupError, OSError) as error:
        fail(str(error) if isinstance(error, StartupError) else first_line(error))


def _settings_from_flags(model: str, backend: str, fixed: dict[str, str]) -> Settings:
    """Only flags count: the variables of the machine that builds stay out of the bento."""
    for key in fixed.keys() & _KEYS:
        _refuse_secret(f"--{key.replace('_', '-')}", f"set {PREFIX}{key.upper()} where it runs")
    if _may_hold_secret(fixed.get("adapter_store", "")):
        _refuse_secret("a password in --adapter-store", "set the store's variables where it runs")
    defaults = {key: field.default for key, field in Settings.model_fields.items()}
    given = {"model": model, "backend": backend, "adapter_dir": None}  # a folder where it runs
    settings = read_settings(**defaults | fixed | given)
    if any(key.lstrip("-").replace("-", "_") == "hf_token" for key in settings.vllm_args):
        _refuse_secret("hf_token in --vllm-args", "set HF_TOKEN where it runs")
    return settings


def _checked_package(text: str) -> str:
    from packaging.requirements import InvalidRequirement, Requirement

    try:
        requirement = Requirement(text.strip())
    except InvalidRequirement:
        fail(f"--package {shown(text)} is not like name, name==1.0 or name @ URL")
    if _may_hold_secret(requirement.url or ""):
        _refuse_secret("a password in --package", "use a URL that needs none")
    return str(requirement)


def _may_hold_secret(url: str) -> bool:
    try:
        parts = urlsplit(url)
    except ValueError:
        return "@" in url
    is_web = parts.scheme.endswith(("http", "https"))  # there a token may stand as the user
    return bool(parts.password or (is_web and parts.username) or (parts.netloc and parts.query))


def _refuse_secret(what: str, instead: str) -> None:
    fail(f"{what} is never built into a bento, which anyone who has it can read; {instead}")


add_setting_flags(build, hidden=_KEYS)
