import pytest

from tests.playground.browser import Playground, chromium
from tests.support.fake import serve_fake
from tests.text.templates import TEMPLATES

ADMIN_KEY = "admin"


@pytest.fixture(scope="session")
async def browser():
    async with chromium() as running:
        yield running


@pytest.fixture
async def ui(browser, request):
    """A new tab; an indirect parameter gives its options. No script may fail or be blocked."""
    async with await browser.new_context(**getattr(request, "param", {})) as context:
        playground = Playground(await context.new_page())
        yield playground
    assert playground.faults == []


@pytest.fixture
async def chat(ui, fake):
    """The playground, open on the scripted server."""
    await ui.open(fake.url)
    return ui


@pytest.fixture
async def second_tab(ui):
    """Another tab of the same browser profile, not yet open on any page."""
    playground = Playground(await ui.page.context.new_page())
    yield playground
    assert playground.faults == []


@pytest.fixture
def tuned(tmp_path, adapter_folder):
    """A scripted server with two adapters, an admin key, and a template that takes tools."""
    template = tmp_path / "template.jinja"
    template.write_text(TEMPLATES["qwen3"], "utf-8")
    adapters = f"butler={adapter_folder},pirate={adapter_folder}"
    with serve_fake(chat_template=template, adapters=adapters, admin_key=ADMIN_KEY) as server:
        yield server
