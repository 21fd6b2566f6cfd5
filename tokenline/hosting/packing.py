"""Builds a bento that has its models and adapters in BentoML's model store."""

import hashlib
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import bentoml
import yaml
from bentoml.exceptions import NotFound
from uv import find_uv_bin

from tokenline.catalog import Catalog
from tokenline.errors import AdapterError, StartupError, shown
from tokenline.hosting.bento import Arguments, StoredModel
from tokenline.hub import DRAFT_MODEL, model_files, model_folder
from tokenline.layout import PROJECT, import_part
from tokenline.repository import GGUF_INDEX
from tokenline.settings import Settings

_LOCK_PLATFORM = "x86_64-manylinux_2_36"  # Debian 12 or later, as Python's slim images are


class _Files(NamedTuple):
    """What one entry of the model store is made from."""

    label: str  # becomes a part of its tag
    folder: Path
    names: list[str]


def build_bento(settings: Settings, arguments: Arguments, name: str) -> str:
    """Return the bento's tag."""
    arguments = arguments.model_copy(update=_store_sources(settings, arguments))
    bentofile = yaml.safe_load((PROJECT / "bentofile.yaml").read_text("utf-8"))
    bentofile["name"] = name
    bentofile["models"] = arguments.stored_tags()
    bentofile["args"] = arguments.model_dump(exclude_defaults=True)
    with tempfile.TemporaryDirectory() as stage:
        _copy_source(Path(stage))
        Path(stage, "bentofile.yaml").write_text(yaml.safe_dump(bentofile), "utf-8")
        # In a process of its own, which imports the copy.
        command = [sys.executable, "-m", "bentoml", "build", "--do-not-track", "--output", "tag"]
        built = subprocess.run(command, cwd=stage, capture_output=True, text=True)
    if built.returncode:
        reason = (built.stderr or built.stdout).strip().rpartition("\n")[2]
        raise StartupError(f"bentoml build failed: {reason}")
    return built.stdout.rpartition("__tag__:")[2].strip()


def lock_packages(arguments: Arguments) -> list[str]:
    """Resolve the image's packages as its own uv would today. No registry is named in them."""
    # BentoML adds its own version to whatever the image is given.
    wanted = [*arguments.requirements(), f"bentoml=={bentoml.__version__}"]
    command = [find_uv_bin(), "pip", "compile", "-", "--quiet", "--no-header", "--no-annotate"]
    command += ["--python", sys.executable, "--python-platform", _LOCK_PLATFORM]
    if not arguments.is_for_gpu:
        command += ["--torch-backend", "cpu"]
    with tempfile.TemporaryDirectory() as empty:  # or uv would read the settings of a project here
        done = subprocess.run(
            command, input="\n".join(wanted), cwd=empty, capture_output=True, text=True
        )
    if done.returncode:
        raise StartupError(f"--lock failed: {' '.join(done.stderr.split())}")
    return [line for line in done.stdout.splitlines() if line[:1].isalnum()]


def _store_sources(settings: Settings, arguments: Arguments) -> dict[str, Any]:
    """Put the models and adapters in the model store, and return the arguments that name them.

    Nothing is stored until every source has been read, so a build that is refused leaves nothing.
    """
    catalog = Catalog(settings)
    main = _model_files(settings.model, catalog.main.folder)
    if arguments.backend == "vllm":
        _refuse_what_vllm_lacks(settings, main.names)
    pooling = {}
    for task, model in catalog.models.items():
        if model is not catalog.main:
            source = getattr(settings, model.settings.source)
            pooling[task] = source, _model_files(source, model.folder)
    adapters = {name: _adapter_files(name, source) for name, source in settings.adapters.items()}
    draft = _draft_files(settings.draft_model) if settings.draft_model else None
    template = settings.chat_template

    stored: dict[str, Any] = {
        "model_name": settings.model,
        "model_tag": _store(main),
        "adapter_tags": {name: _store(files) for name, files in adapters.items()},
        "pooling_models": {
            task: StoredModel(name=source, tag=_store(files))
            for task, (source, files) in pooling.items()
        },
        "draft_tag": _store(draft) if draft else None,
    }
    if template:
        stored["template_tag"] = _store(_Files("chat-template", template.parent, [template.name]))
        stored["template_file"] = template.name
    return stored


def _refuse_what_vllm_lacks(settings: Settings, files: list[str]) -> None:
    """Refuse at build time what would otherwise fail only once the image runs on a GPU."""
    is_given = {
        "a GGUF": GGUF_INDEX in files,
        "--draft-model": settings.draft_model,
        "--quantization int4": settings.quantization == "int4",
        "--speculative-tokens": settings.speculative_tokens,
        "--device-map": settings.device_map,
    }
    for what, given in is_given.items():
        if given:
            raise StartupError(f"--backend vllm cannot serve {what}; the pytorch one can")


def _model_files(source: str, folder: Path) -> _Files:
    return _Files(source.partition("@")[0], folder, model_files(folder))


def _draft_files(source: str) -> _Files:
    try:
        return _model_files(source, model_folder(source, DRAFT_MODEL))
    except StartupError as error:
        raise StartupError(f"--draft-model: {error}") from None


def _adapter_files(name: str, source: str) -> _Files:
    sources = import_part("adapters.sources")
    try:
        if not sources.is_name(name):
            raise AdapterError(f"a name is {sources.NAME_RULE}")
        folder = sources.fetch(source)
        return _Files(name, folder, list(import_part("adapters.folder").read_folder(folder).stamp))
    except AdapterError as error:
        raise StartupError(f"adapter {shown(name)}: {error.message}") from None


def _store(source: _Files) -> str:
    """Copy files into the model store, and return their tag.

    The tag's version is a digest of the files, so a second build stores and uploads nothing.
    """
    folder, files = source.folder, sorted(source.names)
    digest = hashlib.sha256()
    for file in files:
        with (folder / file).open("rb") as content:
            digest.update(file.encode() + hashlib.file_digest(content, "sha256").digest())
    words = re.findall(r"[a-z0-9]+", Path(source.label).name.lower()[:48])
    tag = f"{'-'.join(['tokenline', *words])}:{digest.hexdigest()[:16]}"
    try:
        bentoml.models.get(tag)
    except NotFound:
        with bentoml.models.create(tag) as stored:
            for file in files:
                copy = Path(stored.path, file)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(folder / file, copy)
    return tag


def _copy_source(stage: Path) -> None:
    """Lay the source out as in a checkout, wherever it is installed."""
    package = Path(__file__).parents[1]
    shutil.copytree(package, stage / "tokenline", ignore=shutil.ignore_patterns("__pycache__"))
    if package == PROJECT:
        for part in ("runners", "adapters", "service.py", "pyproject.toml", "bentofile.yaml"):
            (stage / "tokenline" / part).rename(stage / part)
        return
    for pattern in ("runners/**/*.py", "adapters/*.py", "service.py", "pyproject.toml"):
        for file in PROJECT.glob(pattern):
            copy = stage / file.relative_to(PROJECT)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
