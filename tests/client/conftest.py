import pytest

from benchmarks.assets import AdapterSet
from tests.support.models import hub_folder


@pytest.fixture(scope="session")
def adapter_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter") / "small"
    AdapterSet(1, rank=2, modules=("q_proj",)).write(hub_folder(), folder, seed=0)
    return folder
