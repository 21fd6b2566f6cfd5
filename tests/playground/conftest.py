import pytest

from tests.playground.browser import Playground, chromium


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
