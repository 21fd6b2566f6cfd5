import shutil

import pytest

from tests.shipping.support import Voiced, run
from tests.support.models import load_tokenizer, save_adapter, save_tiny_model
from tests.support.server import ROOT


@pytest.fixture(scope="session")
def voiced(tmp_path_factory):
    root = tmp_path_factory.mktemp("voiced")
    model = save_tiny_model(root / "tiny", tokenizer=load_tokenizer(), max_position_embeddings=4096)
    return Voiced(model, save_adapter(model, root / "voice"))


@pytest.fixture(scope="session")
def clone(tmp_path_factory):
    """A repository that holds the work tree as it is now, and a `.env` as a user's would."""
    folder = tmp_path_factory.mktemp("clone")
    names = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in names.splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    (folder / ".env").write_text("TOKENLINE_API_KEY=secret\n")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Copy"]):
        run(*git, *step, cwd=folder)
    return folder


@pytest.fixture
def home(tmp_path):
    """The environment for an empty BentoML store."""
    return {"BENTOML_HOME": str(tmp_path / "bentoml")}
