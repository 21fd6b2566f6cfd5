"""The keys file, and the command that adds to it."""

import codecs
import hashlib
import tomllib

import pytest
from typer.testing import CliRunner

from tokenline import keys
from tokenline.cli import app
from tokenline.errors import StartupError
from tokenline.keys import KeysFile

pytestmark = pytest.mark.quick

ACME, BETA = (hashlib.sha256(key).hexdigest() for key in (b"acme-key", b"beta-key"))
GOOD = f"""
[tenants.acme]
key_sha256 = "{ACME}"
adapters = ["acme-*", "shared"]
may_push = true
weight = 2

[tenants.beta]
key_sha256 = ["{BETA.upper()}"]
adapters = ["beta-*", "shared"]
may_push = ["shared", "acme-*"]
"""
BAD = {
    "not valid TOML": GOOD + "[",
    "not valid TOML: Exceeds": GOOD + "weight = " + "9" * 5000,
    "is not a field; the fields there are key_sha256": GOOD.replace("key_sha256", "key"),
    "'tenant' is not a field": GOOD.replace("tenants.", "tenant."),
    "must be a key's SHA-256": GOOD.replace(ACME, "acme-key"),
    "acme and beta have the same key": GOOD.replace(BETA.upper(), ACME),
    "'tenants.acme.weight'": GOOD.replace("weight = 2", "weight = nan"),
    "'tenants.acme.max_sequences'": GOOD.replace("weight = 2", "max_sequences = true"),
    "'tenants.acme.tokens_per_minute'": GOOD.replace("weight = 2", "tokens_per_minute = 0"),
    "a tenant's name must be": GOOD.replace("tenants.acme", 'tenants."a\\n%s"'),
    "'version'": "version = 2\n" + GOOD,
}


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(keys, "CHECK_SECONDS", 0)
    monkeypatch.delenv("TOKENLINE_KEYS_FILE", raising=False)
    (path := tmp_path / "keys.toml").write_text(GOOD)
    return path


def test_a_tenant_may_change_only_what_is_its_own(path):
    file = KeysFile(path)
    acme, beta = file.find(b"acme-key"), file.find(b"beta-key")
    names = ["acme-1", "shared", "beta-1", "ACME-1", "shared@rival"]
    assert [name for name in names if acme.may_use(name)] == ["acme-1", "shared"]
    assert [name for name in names if acme.may_change(name)] == ["acme-1"]
    assert [name for name in names if beta.may_change(name)] == ["shared"]
    assert (acme.weight, beta.weight) == (2, 1)
    assert file.find(ACME.encode()) is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(path, encoding):
    clean = KeysFile(path).find(b"acme-key")
    path.write_bytes(GOOD.replace("\n", "\r\n").encode(encoding))
    assert KeysFile(path).find(b"acme-key") == clean


@pytest.mark.parametrize("reason", BAD)
def test_a_bad_file_stops_the_start_and_shows_no_key(path, reason):
    path.write_text(BAD[reason])
    with pytest.raises(StartupError) as refusal:
        KeysFile(path)
    message = str(refusal.value)
    assert reason in message
    assert "acme-key" not in message and "\n" not in message


@pytest.mark.parametrize(
    "content", [GOOD.encode() + b"[", b"", codecs.BOM_UTF8, b"# \xe9\xe9 caf\xe9", None]
)
async def test_a_bad_edit_keeps_the_old_keys_until_a_good_one(path, content, caplog):
    file = KeysFile(path)
    path.unlink() if content is None else path.write_bytes(content)
    await file.refresh()
    await file.refresh()
    assert file.is_refused and file.find(b"acme-key").tenant == "acme"
    assert caplog.text.count("the old keys stay") == 1
    path.write_text(GOOD.replace(ACME, hashlib.sha256(b"next-key").hexdigest()))
    await file.refresh()
    assert not file.is_refused and file.find(b"acme-key") is None
    assert file.find(b"next-key").tenant == "acme"


def new(*arguments):
    return CliRunner().invoke(app, ["keys", "new", *map(str, arguments)])


def test_a_new_key_is_printed_with_its_table(path):
    patterns = ['a"*', "b\\😀", "c"]
    result = new("a.b", "--adapters", ",".join(patterns[:2]), "--adapters", "c", "--weight", 3)
    key, table = result.stdout.split("\n", 1)
    digest = hashlib.sha256(key.encode()).hexdigest()
    expected = {"key_sha256": digest, "adapters": patterns, "weight": 3}
    assert tomllib.loads(table) == {"tenants": {"a.b": expected}}


@pytest.mark.parametrize(
    "old", [None, codecs.BOM_UTF8 + GOOD.replace("\n", "\r\n").encode() + b"# x"]
)
def test_a_new_tenant_is_added_to_the_file(path, old):
    path.unlink() if old is None else path.write_bytes(old)
    key = new("gamma", "--keys-file", path, "--max-sequences", 4).stdout.strip().encode()
    assert KeysFile(path).find(key).max_sequences == 4
    assert path.read_bytes().startswith(old or b"version = 1") and key not in path.read_bytes()


@pytest.mark.parametrize("arguments", [["acme"], ["a b"], ["gamma", "--weight", "0"]])
def test_a_refused_command_prints_no_key_and_changes_nothing(path, arguments):
    result = new(*arguments, "--keys-file", path)
    assert (result.exit_code, result.stdout, path.read_text()) == (1, "", GOOD)
    assert result.stderr.startswith("tokenline: ")
