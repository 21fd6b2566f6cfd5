"""Tars as users make them, and as they should not."""

import gzip
import io
import subprocess
import tarfile

import pytest

from adapters import archive
from adapters.folder import NAMED_TEMPLATES, TOKENIZER_FILES, parse_files
from adapters.tensors import WEIGHT_FILES
from tests.support.adapters import read_adapter, tar_of, write_adapter
from tokenline.client import upload
from tokenline.errors import AdapterError

pytestmark = pytest.mark.quick


def read(data):
    return archive.read_tar(io.BytesIO(data), 1 << 20)


@pytest.fixture
def folder(tmp_path):
    write_adapter(tmp_path / "run" / "checkpoint-10", seed=1)
    (tmp_path / "run" / "optimizer.pt").write_bytes(bytes(2 << 20))
    (tmp_path / "run" / "._adapter_config.json").write_bytes(b"\0")
    return write_adapter(tmp_path / "run")


@pytest.mark.parametrize("form", ["gnu", "pax", "ustar"])
def test_a_trainers_folder_is_read_however_tar_packed_it(folder, form):
    for arguments in (["-C", folder, "."], ["-C", folder.parent, folder.name]):
        files = read(subprocess.check_output(["tar", "-c", f"--format={form}", *arguments]))
        assert parse_files(files).adapter.digest == read_adapter(folder).digest
        assert len(files) == 2


def test_a_tar_that_is_cut_anywhere_is_refused(tmp_path):
    (write_adapter(tmp_path) / "chat_template.jinja").write_text("x")
    whole = b"".join(upload.FolderTar(tmp_path, None).chunks())
    assert len(read(whole)) == 3
    for size in range(0, len(whole) - tarfile.BLOCKSIZE, 128):
        with pytest.raises(AdapterError, match="cut short"):
            read(whole[:size])


@pytest.mark.parametrize(
    ("name", "kind", "cause"),
    [
        ("../out", tarfile.REGTYPE, "leaves the folder"),
        ("a/../../out", tarfile.REGTYPE, "leaves the folder"),
        ("..\\out", tarfile.REGTYPE, "leaves the folder"),
        ("/out", tarfile.DIRTYPE, "leaves the folder"),
        ("tokenizer.json", tarfile.SYMTYPE, "has a link"),
        ("tokenizer.json", tarfile.LNKTYPE, "has a link"),
        ("pipe", tarfile.FIFOTYPE, "no plain file"),
        ("x" * 5000, tarfile.REGTYPE, "too long"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_one_bad_member_spoils_the_tar(tmp_path, name, kind, cause):
    member = tarfile.TarInfo(name)
    member.type, member.linkname = kind, "adapter_config.json"
    with pytest.raises(AdapterError, match=cause):
        read(member.tobuf() + tar_of(write_adapter(tmp_path)))


@pytest.mark.parametrize("form", ["gnu", "pax"])
def test_a_sparse_file_is_refused(folder, form):
    with (folder / "holes").open("wb") as file:
        file.truncate(1 << 20)
    flags = ["--sparse", "--hole-detection=raw", f"--format={form}"]
    with pytest.raises(AdapterError, match="sparse file"):
        read(subprocess.check_output(["tar", "-c", *flags, "-C", folder, "."]))


def test_what_is_not_one_adapter_in_a_plain_tar_is_named(tmp_path):
    for name in "ab":
        write_adapter(tmp_path / "two" / name)
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text("{}")
    good = tar_of(tmp_path / "two" / "a")
    for data, cause in [
        (tar_of(tmp_path / "two"), "several adapters"),
        (tar_of(tmp_path / "model"), "a whole model"),
        (gzip.compress(good), "compressed with gzip"),
        (b'{"source": "x"}', "no tar"),
        (tarfile.TarInfo("x").tobuf() * archive.MAX_MEMBERS + good, "more than 1024 members"),
    ]:
        with pytest.raises(AdapterError, match=cause):
            read(data)


def test_the_client_sends_all_that_the_server_reads_and_no_training_state(folder):
    names = [*TOKENIZER_FILES, NAMED_TEMPLATES.replace("*", "tool_use")]
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).symlink_to(folder / "adapter_config.json")
    tar = upload.FolderTar(folder, None)
    data = b"".join(tar.chunks())
    assert read(data).keys() == {*names, "adapter_config.json", "adapter_model.safetensors"}
    assert tar.size_bytes == len(data) < 1 << 20
    assert upload.WEIGHT_FILES == WEIGHT_FILES


def test_the_client_does_not_finish_a_tar_whose_files_change(folder):
    tar = upload.FolderTar(folder, lambda *_: write_adapter(folder, seed=5))
    with pytest.raises(AdapterError, match="changed while it was being sent"):
        list(tar.chunks())
