"""Chromium and the playground's page. Playwright is imported on use, so that these tests can be
collected where it is not installed."""

import contextlib
import shutil

# Resolves to the test's own loopback server, but the browser does not count it as secure.
PLAIN_HOST = "playground.test"
PHONE = {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True}
_TIMEOUT_MS = 60_000


@contextlib.asynccontextmanager
async def chromium():
    from playwright import async_api

    names = ("chromium", "chromium-browser", "google-chrome")
    executable = next(filter(None, map(shutil.which, names)), None)
    assert executable, f"these tests need one of {names} on PATH"
    async_api.expect.set_options(timeout=_TIMEOUT_MS)
    flags = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-gpu",
        "--disable-quic",
        "--disable-sync",
        "--no-proxy-server",
        f"--host-resolver-rules=MAP {PLAIN_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    async with async_api.async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=executable, args=flags)


def expect(locator):
    from playwright import async_api

    return async_api.expect(locator)


class Playground:
    """The page as a user finds it: by role and label."""

    def __init__(self, page):
        page.set_default_timeout(_TIMEOUT_MS)
        self.page = page
        self.message = self.field("Message")
        self.replies = page.get_by_role("article")
        self.texts = self.replies.locator(".text")
        self.requests = []
        self.faults = []
        page.on("request", lambda request: self.requests.append(request))
        page.on("pageerror", lambda error: self.faults.append(error.message))
        page.on("console", self._note_violation)

    def _note_violation(self, entry):
        if "Content Security Policy" in entry.text or "Trusted" in entry.text:
            self.faults.append(entry.text)

    @property
    def sent(self):
        return [request.post_data_json for request in self.requests if request.method == "POST"]

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def field(self, label):
        return self.page.get_by_label(label, exact=True)

    async def open(self, url):
        await self.page.goto(f"{url}/chat")
        await expect(self.page.locator("#model")).not_to_be_empty()

    async def start(self, text="Hi"):
        await self.message.fill(text)
        await self.message.press("Enter")

    async def finish(self):
        await expect(self.button("Send")).to_be_visible()

    async def say(self, text="Hi"):
        await self.start(text)
        await self.finish()

    async def copy(self, name):
        """What a copy button puts on the clipboard, found by pasting it."""
        button = self.page.locator("button", has_text=name).last
        await button.click()
        await expect(button).to_have_attribute("data-result", "Copied")
        await self.message.clear()
        await self.message.press("ControlOrMeta+V")
        return await self.message.input_value()
