"""The manual's links, names, tables and examples stay true."""

import json
import re
import shlex
import subprocess
import sys

import pytest
import typer

import tokenline
from tests.support.manual import PAGES, anchors, blocks, code_spans, local_links, name_of
from tests.support.server import ROOT
from tokenline import errors
from tokenline.cli import app
from tokenline.settings import Settings, read_settings

INDEX = ROOT / "docs/README.md"
every_page = pytest.mark.parametrize("page", PAGES, ids=name_of)


def block_with(page, language, word):
    [block] = [block for block in blocks(page, language) if word in block]
    return block


def pointed_at(server, code):
    return re.sub(r"127\.0\.0\.1:\d+", server.url.removeprefix("http://"), code)


def run_against(server, *command, code):
    return subprocess.check_output([*command, pointed_at(server, code)], text=True)


@every_page
def test_links_lead_somewhere(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in local_links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


def test_the_index_lists_every_page():
    listed = {target for target, _ in local_links(INDEX)}
    assert set(PAGES) - listed == {ROOT / "README.md", INDEX}


def test_the_index_lists_every_exported_name():
    assert set(tokenline.__all__) <= set(code_spans(INDEX))


def test_the_settings_page_has_every_setting_with_its_default():
    page = (ROOT / "docs/settings.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| (?:`(.*?)` )?\|", page, re.MULTILINE)
    assert sorted(name.lower() for name, _ in rows) == sorted(Settings.model_fields)
    for name, default in ((name.lower(), default) for name, default in rows):
        field = Settings.model_fields[name]
        if default:
            assert getattr(read_settings(**{name: default}), name) == field.default, name
        else:
            assert field.default in (None, {}, []), name


def test_every_error_code_is_listed():
    sources = [*ROOT.glob("tokenline/**/*.py"), *ROOT.glob("runners/**/*.py")]
    text = "".join(path.read_text() for path in sources if path.parent.name != "client")
    codes = set(re.findall(r'\bcode ?= ?"(\w+)"', text))
    assert errors.OverloadedError.code in codes
    assert codes <= {*code_spans("docs/stream.md"), *code_spans("docs/batch.md")}


@every_page
def test_named_variables_files_and_make_targets_exist(page):
    variables = {name.lower() for name in re.findall(r"TOKENLINE_([A-Z_]+)", page.read_text())}
    assert variables <= {*Settings.model_fields, "endpoint"}

    source_file = r"(tokenline|runners|adapters|tests|benchmarks|deploy|examples)/[\w/-]+\.\w+"
    files = [span for span in code_spans(page) if re.fullmatch(source_file, span)]
    assert [file for file in files if not (ROOT / file).exists()] == []

    code = "\n".join([*code_spans(page), *blocks(page, "sh")])
    targets = " ".join(re.findall(r"^([\w -]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    assert set(re.findall(r"^make ([\w-]+)", code, re.MULTILINE)) <= set(targets.split())


def tokenline_commands(page):
    """The arguments of each `tokenline` command in the page's shell code."""
    code = "".join(blocks(page, "sh", "text")).replace("\\\n", "")
    for line in re.findall(r"(?:^|[ (/])tokenline (.*)", code, re.MULTILINE):
        words = shlex.shlex(line, posix=True, punctuation_chars=True)
        words.whitespace_split = True
        arguments = []
        while (word := words.get_token()) is not None and word[:1] not in set("|&;<>)"):
            arguments.append(word)
        if not arguments[0].startswith("-"):  # as in `--name tokenline -p ...`, which is no command
            yield arguments


@every_page
def test_commands_have_only_flags_that_exist(page, command_line):
    for arguments in tokenline_commands(page):
        command, rest = command_line, arguments
        while hasattr(command, "commands"):
            command, rest = command.commands[rest[0]], rest[1:]
        flags = {flag for param in command.params for flag in param.opts + param.secondary_opts}
        assert {word for word in rest if word.startswith("--")} <= flags | {"--help"}, arguments


@pytest.fixture(scope="module")
def command_line():
    return typer.main.get_command(app)


@pytest.mark.parametrize(
    "page",
    [
        "getting-started",
        "stream",
        "text",
        "tools",
        "structured-output",
        "reasoning",
        "clients",
        "messages",
    ],
)
def test_the_curl_examples_are_accepted(page, fake):
    examples = [block for block in blocks(f"docs/{page}.md", "sh") if block.startswith("curl")]
    assert examples
    for example in examples:
        strict = 'set -eo pipefail; curl() { command curl -sS --fail "$@"; }\n'
        printed = run_against(fake, "bash", "-c", code=strict + example)
        assert printed and '"error"' not in printed, example


def test_the_guide_to_migrating_gets_the_header_that_it_describes(fake):
    example = block_with("docs/guides/migrating.md", "sh", "curl")
    printed = run_against(fake, "sh", "-c", code=example.replace('"model": "my-model", ', ""))
    assert "x-tokenline-ignored: repeat_penalty" in printed.splitlines()


@pytest.mark.parametrize(
    ("page", "words"),
    [
        ("getting-started", ["Client"]),
        ("python", ["Delta"]),
        ("clients", ["extra_body"]),
        ("messages", ["Anthropic"]),
        ("responses", ["previous_response_id", "background"]),
        ("deploy", ["X-Session-Id"]),
    ],
)
def test_the_python_examples_print_the_reply(page, words, fake, capsys):
    fake.says("Heavy rain.")
    names = {}  # a page's later examples go on from its earlier ones
    for word in words:
        code = block_with(f"docs/{page}.md", "python", word)
        code = re.sub(r'\bClient\((?!")', 'Client("127.0.0.1:3000", ', code)
        exec(pointed_at(fake, code), names)
        assert "Heavy rain." in capsys.readouterr().out


def test_the_readme_shows_what_its_curl_prints(server):
    def without_id(lines):
        return [json.loads(line) | {"id": None} for line in lines.splitlines()]

    printed = run_against(server, "sh", "-c", code=block_with("README.md", "sh", "curl"))
    assert without_id(printed) == without_id(block_with("README.md", "json", "delta"))


def test_the_readmes_python_example_runs(server):
    example = block_with("README.md", "python", "Open")
    assert "Paris" in run_against(server, sys.executable, "-c", code=example)
