"""Chromium and the playground's page. Playwright is imported on use, so that these tests can be
collected where it is not installed."""

import contextlib
import shutil

# Resolves to the test's own loopback server, but the browser does not count it as secure.
PLAIN_HOST = "playground.test"
PHONE = {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True}
LANDSCAPE = PHONE | {"viewport": {"width": 844, "height": 390}}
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
        self.headings = self.replies.get_by_role("heading", level=3)
        self.alerts = page.get_by_role("alert")
        self.notice = page.locator("#notice")
        self.saved_list = page.locator("#conversations")
        self.titles = self.saved_list.get_by_role("link")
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

    @property
    def histories(self):
        """The contents of the messages of each request."""
        return [[message["content"] for message in body["messages"]] for body in self.sent]

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def field(self, label):
        return self.page.get_by_label(label, exact=True)

    async def open(self, url):
        await self.page.goto(f"{url}/chat")
        await expect(self.page.locator("#model")).not_to_be_empty()

    async def saved(self):
        await expect(self.saved_list).to_have_attribute("aria-busy", "false")

    async def reload(self):
        await self.saved()
        await self.page.reload()
        await expect(self.page.locator("#model")).not_to_be_empty()

    async def menu(self, title, action):
        """Choose from the menu of a conversation in the list."""
        row = self.saved_list.get_by_role("listitem").filter(has_text=title)
        await row.get_by_label("Rename, export or delete").click()
        await self.button(action).click()

    async def start(self, text="Hi"):
        await self.message.fill(text)
        await self.message.press("Control+Enter")  # which sends on a phone too

    async def finish(self):
        await expect(self.button("Send")).to_be_enabled()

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
