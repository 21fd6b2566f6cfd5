"""The README's examples, the settings table and the links stay true."""

import json
import re
import subprocess
import sys

import pytest

from tests.support.server import ROOT
from tokenline import errors
from tokenline.settings import Settings, read_settings

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def readme_block(language, containing):
    blocks = re.findall(rf"```{language}\n(.*?)```", PAGES[0].read_text(), re.DOTALL)
    [block] = [block for block in blocks if containing in block]
    return block


def run_against(server, *command, code):
    code = code.replace("127.0.0.1:3000", server.url.removeprefix("http://"))
    return subprocess.run([*command, code], capture_output=True, text=True, check=True).stdout


def test_the_readme_shows_what_its_curl_prints(server):
    def without_id(lines):
        return [json.loads(line) | {"id": None} for line in lines.splitlines()]

    printed = run_against(server, "sh", "-c", code=readme_block("sh", "curl"))
    assert without_id(printed) == without_id(readme_block("json", "delta"))


def test_the_readmes_python_example_runs(server):
    assert "Paris" in run_against(server, sys.executable, "-c", code=readme_block("python", "Open"))


def test_the_settings_table_has_every_setting_with_its_default():
    table = (ROOT / "docs/settings.md").read_text()
    rows = dict(re.findall(r"^\| `(\w+)` \| (?:`(.*?)` )?\|", table, re.MULTILINE))
    assert list(rows) == [name.upper() for name in Settings.model_fields]
    for name, field in Settings.model_fields.items():
        if default := rows[name.upper()]:
            assert getattr(read_settings(**{name: default}), name) == field.default, name
        else:
            assert field.default in (None, {}, []), name


def test_every_error_code_is_listed():
    sources = [*ROOT.glob("tokenline/**/*.py"), *ROOT.glob("runners/**/*.py")]
    text = "".join(path.read_text() for path in sources if "client" not in path.parts[-2])
    codes = set(re.findall(r'\bcode ?= ?"(\w+)"', text))
    assert errors.OverloadedError.code in codes
    listed = set(re.findall(r"`(\w+)`", (ROOT / "docs/stream.md").read_text()))
    assert codes <= listed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles], anchor
