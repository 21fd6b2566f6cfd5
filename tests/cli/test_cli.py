import importlib.metadata
import json
import os
import socket
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from tests.conftest import ADMIN_KEY
from tests.support.models import SMOL, load_tokenizer
from tests.support.server import free_port
from tokenline import TokenlineError
from tokenline.cli import app
from tokenline.cli.common import escape_controls
from tokenline.errors import BadRequestError
from tokenline.settings import Settings, read_settings


def run(*arguments, server=None, **options):
    endpoint = ["--endpoint", server.url] if server else []
    return CliRunner().invoke(app, [*arguments, *endpoint], catch_exceptions=False, **options)


def prompts(server):
    return [load_tokenizer().decode(job.prompt_ids) for job in server.runner.jobs]


def as_chat(*turns):
    roles = ["user", "assistant"] * len(turns)
    messages = [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]
    return load_tokenizer().apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )


@pytest.fixture
def execs(monkeypatch):
    """What `serve` would become: (command, environment)."""
    calls = []
    monkeypatch.setattr("tokenline.cli.serve._check_address", lambda host, port: None)
    monkeypatch.setattr(os, "execve", lambda _, command, env: calls.append((command, env)))
    return calls


def test_help_shows_every_setting_and_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "tokenline", "serve", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    for name in Settings.model_fields.keys() - {"model"}:
        assert f"--{name.replace('_', '-')} " in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "bentoml", "fastapi", "httpx", "aiohttp"}


def test_serve_listens_on_loopback_and_reports_no_usage(execs):
    run("serve", env={"BENTOML_DO_NOT_TRACK": None})
    [(command, environment)] = execs
    assert command[-4:] == ["--host", "127.0.0.1", "--port", "3000"]
    assert environment["BENTOML_DO_NOT_TRACK"] == "true"


def test_flags_become_settings_and_win_over_variables(execs, monkeypatch):
    flags = "my/model --backend pt --kv-cache-bytes 1MiB --no-trust-remote-code --api-key secret"
    variables = {"tokenline_backend": "vllm", "TOKENLINE_TRUST_REMOTE_CODE": "1"}
    adapters = ["--adapter", "a=one", "--adapter", "b=some/two"]
    run("serve", *flags.split(), *adapters, env=variables | {"TOKENLINE_MAX_N": "7"})
    [(command, environment)] = execs
    monkeypatch.setattr(os, "environ", environment)
    settings = read_settings()
    assert (settings.model, settings.backend, settings.max_n) == ("my/model", "pytorch", 7)
    assert (settings.kv_cache_bytes, settings.trust_remote_code) == (1 << 20, False)
    assert settings.adapters == {"a": "one", "b": "some/two"}
    assert settings.api_key.get_secret_value() == "secret" and "secret" not in command


def test_serve_ends_with_the_services_line_and_exit_code(tmp_path):
    (tmp_path / "service.py").write_text("raise SystemExit('the service.py of another project')")
    flags = ["--port", str(free_port()), "--max-num-seqs", "none"]
    result = subprocess.run(
        [sys.executable, "-m", "tokenline", "serve", *flags],
        cwd=tmp_path,
        env=os.environ | {"BENTOML_HOME": str(tmp_path / "home")},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert "TOKENLINE_MAX_NUM_SEQS='none'" in result.stderr.splitlines()[-1]


def test_serve_imports_nothing_from_the_working_folder_but_reads_paths_from_it(tmp_path):
    for name in ("h2", "tokenline", "bentoml", "service", "runners", "torch", "yaml", "random"):
        (tmp_path / f"{name}.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text("{}")
    (tmp_path / "chat.jinja").write_text("")
    # Only the worker refuses an adapter with the model's name, once it has found both paths.
    flags = f"model --chat-template chat.jinja --adapter model=x --port {free_port()}"
    result = subprocess.run(
        [sys.executable, "-P", "-m", "tokenline", "serve", *flags.split()],
        cwd=tmp_path,
        env=os.environ | {"BENTOML_HOME": "home"},
        capture_output=True,
        text=True,
    )
    assert "'model' is the model's name" in result.stderr
    assert not (tmp_path / "imported").exists()


def test_an_address_that_cannot_be_listened_on_gives_one_line(monkeypatch):
    monkeypatch.delattr(os, "execve")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        for host, cause in [("localhost", "already in use"), ("my host", "not an IP address")]:
            result = run("serve", "--host", host, "--port", port)
            [line] = result.stderr.splitlines()
            assert result.exit_code == 1 and cause in line


def test_version_is_that_of_the_installed_package():
    assert run("--version").stdout == f"tokenline {importlib.metadata.version('tokenline')}\n"


def test_the_endpoint_comes_from_the_environment_unless_a_flag_gives_it(fake):
    fake.says("Yes.")
    assert run("query", "Hi", env={"TOKENLINE_ENDPOINT": fake.url}).stdout == "Yes.\n"
    assert run("query", "Hi", server=fake, env={"TOKENLINE_ENDPOINT": "::"}).stdout == "Yes.\n"


def test_query_prints_the_text_as_it_is(fake):
    text = "[bold]東北[/bold] :smile: [/oops] " + "long " * 40 + "\x1b[31m"
    fake.says(text)
    result = run("query", "What is the weight of the earth?", server=fake)
    assert (result.exit_code, result.stdout) == (0, text + "\n")
    assert prompts(fake) == [as_chat("What is the weight of the earth?")]


def test_a_terminal_gets_no_commands_from_the_model():
    assert escape_controls("a\x1b[2J\tb\r\n東\x9b") == "a\\x1b[2J\tb\r\n東\\x9b"


def test_query_reads_a_pipe_as_editors_save_it(fake):
    run("query", server=fake, input=b"\xef\xbb\xbfone\r\ntwo\r\n")
    run("query", "Sum up.", server=fake, input="one\n")
    assert prompts(fake) == [as_chat("one\ntwo"), as_chat("Sum up.\n\none")]


@pytest.mark.parametrize(("piped", "cause"), [(b"", "give a prompt"), (b"a\xff", "not UTF-8")])
def test_query_names_what_is_wrong_with_a_pipe(fake, piped, cause):
    result = run("query", server=fake, input=piped)
    assert result.exit_code == 1 and cause in result.stderr


def test_query_sends_a_raw_prompt_to_a_model_with_no_chat_template(fake, monkeypatch):
    encode = fake.engine.codec.encode

    def encode_prompts_only(request, max_tokens, **options):
        if request.messages:
            raise BadRequestError("no template", code="no_chat_template")
        return encode(request, max_tokens)

    monkeypatch.setattr(fake.engine.codec, "encode", encode_prompts_only)
    fake.says(" a time")
    assert run("query", "Once upon", server=fake).stdout == " a time\n"
    assert prompts(fake) == ["Once upon"]


def test_a_failure_keeps_the_text_so_far_and_exits_with_1(fake):
    fake.says("Hello")
    fake.runner.script.append(TokenlineError("the step failed"))
    result = run("query", "Hi", server=fake)
    assert (result.exit_code, result.stdout) == (1, "Hello\n")
    assert result.stderr == "tokenline: the step failed\n"


@pytest.mark.parametrize("command", ["query Hi", "chat", "adapters list", "bench"])
def test_a_server_that_is_down_gives_one_line(command):
    address = f"127.0.0.1:{free_port()}"
    result = run(*command.split(), "--endpoint", address)
    [line] = result.stderr.splitlines()
    assert (result.exit_code, result.stdout) == (1, "") and address in line


def test_chat_remembers_until_it_is_cleared_and_survives_a_long_turn(fake):
    fake.says("Yes.")
    lines = ["One", "", "word " * 3000, "Two", "/clear", "Three", "/exit", "Four"]
    result = run("chat", server=fake, input="\n".join(lines))
    assert prompts(fake) == [as_chat("One"), as_chat("One", "Yes.", "Two"), as_chat("Three")]
    assert result.stdout == "Yes.\n" * 3 and "/clear starts anew" in result.stderr


def test_chat_keeps_its_commands_from_the_model_and_switches_adapters(fake, adapter_folder):
    key = {"TOKENLINE_ADMIN_KEY": ADMIN_KEY}
    run("adapters", "add", "my voice", str(adapter_folder), server=fake, env=key)
    fake.says("Yes.")
    lines = ["/help", "/hlep", "/adapter my voice", "One", "/adapter nope", "/etc/hosts"]
    result = run("chat", server=fake, input="\n".join([*lines, "/adapter", "/clear", "Two"]))
    run("adapters", "remove", "my voice", server=fake, env=key)
    assert prompts(fake) == [as_chat("One"), as_chat("One", "Yes.", "/etc/hosts"), as_chat("Two")]
    assert [bool(job.adapter) for job in fake.runner.jobs] == [True, True, False]
    assert result.stdout == "Yes.\n" * 3
    for told in ("/adapter NAME", "/hlep is not a command", "no adapter named 'nope'"):
        assert told in result.stderr


def test_adapters_are_added_from_a_relative_folder_used_and_removed(
    fake, adapter_folder, monkeypatch
):
    key = {"TOKENLINE_ADMIN_KEY": ADMIN_KEY}
    monkeypatch.chdir(adapter_folder.parent)
    assert run("adapters", "add", "formal", adapter_folder.name, server=fake).exit_code == 1
    run("adapters", "add", "formal", adapter_folder.name, server=fake, env=key)
    assert run("adapters", "list", server=fake).stdout.split()[5:8] == ["formal", "2", "yes"]
    run("query", "Hi", "--adapter", "formal", server=fake)
    assert fake.runner.jobs[0].adapter
    assert run("adapters", "remove", "formal", server=fake, env=key).exit_code == 0
    assert "formal" not in run("adapters", "list", server=fake).stdout


def test_bench_reports_the_tokens_that_were_asked_for(fake):
    sizes = "--clients 2 --requests 3 --prompt-tokens 5 --shared-tokens 2 --output-tokens 4"
    summary = json.loads(run("bench", *sizes.split(), "--json", server=fake).stdout)
    assert (summary["models"], summary["prompt_tokens"], summary["output_tokens"]) == (
        [SMOL],
        21,
        12,
    )
    assert len({tuple(job.prompt_ids[:2]) for job in fake.runner.jobs}) == 1
    table = run("bench", *sizes.split(), "--chat", server=fake).stdout
    assert all(part in table for part in ["tokens/s", "p99", "first token", "between tokens"])
