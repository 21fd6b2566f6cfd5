import os

import pytest

from tokenline.errors import StartupError
from tokenline.settings import read_settings, warn_of_unknown_variables


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("TOKENLINE_")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("backend", "pt", "pytorch"),
        ("backend", " vLLM\r", "vllm"),
        ("backend", "", "auto"),
        ("dtype", "Float32", "float32"),
        ("kv_cache_bytes", "512MiB", 512 << 20),
        ("adapters", " a = x/y , b=/z,", {"a": "x/y", "b": "/z"}),
        ("allowed_origins", "https://A.example/, *", ["https://a.example", "*"]),
        ("vllm_args", '{"enforce_eager": true}', {"enforce_eager": True}),
        ("device_map", "auto", "auto"),
        ("device_map", '{"": "cpu"}', {"": "cpu"}),
        ("trust_remote_code", "True\r", True),
    ],
)
def test_a_setting_reads_as_people_type_it(monkeypatch, name, text, value):
    monkeypatch.setenv(f"TOKENLINE_{name.upper()}", text)
    assert getattr(read_settings(), name) == value


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("BACKEND", "onnx", "pytorch"),
        ("MAX_NUM_SEQS", "0", "greater than or equal to 1"),
        ("KV_CACHE_BYTES", "lots", "byte"),
        ("ADAPTERS", "folder", "name=source"),
        ("ADAPTERS", "a=x,a=y", "twice"),
        ("ADAPTER_DIR", "/no/such/folder", "directory"),
        ("VLLM_ARGS", "{oops", "JSON"),
        ("ALLOWED_ORIGINS", "example.com", "https://"),
        ("API_KEY", "  ", "blank"),
    ],
)
def test_a_bad_setting_is_named_in_one_line(monkeypatch, name, text, cause):
    monkeypatch.setenv(f"TOKENLINE_{name}", text)
    with pytest.raises(StartupError, match=f"^TOKENLINE_{name}.*{cause}") as raised:
        read_settings()
    assert "\n" not in str(raised.value)


def test_an_unknown_variable_gets_a_warning_with_a_hint(monkeypatch, caplog):
    monkeypatch.setenv("TOKENLINE_ADAPTER", "a=b")
    monkeypatch.setenv("TOKENLINE_DTYPE", "auto")
    warn_of_unknown_variables()
    assert caplog.messages == [
        "TOKENLINE_ADAPTER is not a setting, and is ignored. Did you mean TOKENLINE_ADAPTERS?"
    ]
