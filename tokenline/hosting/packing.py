"""Builds a bento that has its model and adapters in BentoML's model store."""

import hashlib
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import bentoml
import yaml
from bentoml.exceptions import NotFound

from tokenline.errors import AdapterError, StartupError, shown
from tokenline.hosting.bento import Arguments
from tokenline.hub import model_files, model_folder
from tokenline.layout import PROJECT, import_part
from tokenline.repository import GGUF_INDEX


def build_bento(model: str, adapters: Mapping[str, str], arguments: Arguments, name: str) -> str:
    """Return the bento's tag. Nothing is stored until every source has been read."""
    folder = model_folder(model)
    files = model_files(folder)
    if arguments.backend == "vllm" and GGUF_INDEX in files:
        raise StartupError("--backend vllm cannot serve a GGUF; the pytorch one can")
    adapter_files = {name: _adapter_files(name, source) for name, source in adapters.items()}
    model_tag = _store(model.partition("@")[0], folder, files)
    adapter_tags = {name: _store(name, *found) for name, found in adapter_files.items()}
    stored = {"model_name": model, "model_tag": model_tag, "adapter_tags": adapter_tags}

    bentofile = yaml.safe_load((PROJECT / "bentofile.yaml").read_text("utf-8"))
    bentofile["name"] = name
    bentofile["models"] = [model_tag, *adapter_tags.values()]
    bentofile["args"] = arguments.model_dump(exclude_defaults=True) | stored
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


def _adapter_files(name: str, source: str) -> tuple[Path, list[str]]:
    sources = import_part("adapters.sources")
    try:
        if not sources.is_name(name):
            raise AdapterError(f"a name is {sources.NAME_RULE}")
        folder = sources.fetch(source)
        return folder, list(import_part("adapters.folder").read_folder(folder).stamp)
    except AdapterError as error:
        raise StartupError(f"adapter {shown(name)}: {error.message}") from None


def _store(name: str, folder: Path, files: Iterable[str]) -> str:
    """The version is a digest of the files, so a second build stores and uploads nothing."""
    files = sorted(files)
    digest = hashlib.sha256()
    for file in files:
        with (folder / file).open("rb") as content:
            digest.update(file.encode() + hashlib.file_digest(content, "sha256").digest())
    words = re.findall(r"[a-z0-9]+", Path(name).name.lower()[:48])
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
