"""A scripted server whose model reads images, and a web server on loopback that holds some."""

import asyncio
import contextlib
import http.server
import threading

import pytest

from tests.api.tenants.conftest import keys_text
from tests.support.fake import FakeRunner, serve_fake
from tests.support.pictures import plain, smol_vlm_without_weights
from tokenline.contract import ModelInfo, PreparedImage

IMAGE_TOKEN_ID = 49190
LIMITS = {
    "max_images": 4,
    "max_image_bytes": 300_000,
    "max_image_pixels": 1_000_000,
    "max_body_bytes": 50_000,
}


class SeeingRunner(FakeRunner):
    """An image takes a token for each pixel of its width. It waits while `holds_images` is set."""

    def reset(self):
        super().reset()
        self.holds_images = False
        self.salts = []  # of the images that it was asked to prepare
        self.num_preparing = 0

    async def start(self):
        return ModelInfo(context_length=2048, vocab_size=49280, why_no_images=None)

    async def prepare_image(self, image, cache_salt=""):
        self.salts.append(cache_salt)
        self.num_preparing += 1
        try:
            while self.holds_images:
                await asyncio.sleep(0.01)
        finally:
            self.num_preparing -= 1
        width = image.decode().width
        return PreparedImage(
            image=image,
            placeholder="<image>",
            markup="<image>" * width,
            token_id=IMAGE_TOKEN_ID,
            num_tokens=width,
        )

    @property
    def colours(self):
        """Those of the latest job's images."""
        return [each.image.decode().getpixel((0, 0)) for each in self.jobs[-1].images]


class _Site(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        path, _, target = self.path.partition("?")
        self.send_response({"/redirect": 302, "/loop": 302, "/missing": 404}.get(path, 200))
        self.send_header("Location", target or path)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            while path == "/endless":
                self.wfile.write(bytes(65536))
            if path == "/stalled":
                self.rfile.read(1)  # returns when the other side hangs up
                self.server.hung_up.set()
            self.wfile.write(plain("red") + bytes(200_000 if path == "/large" else 0))

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def _serve_site():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Site) as site:
        site.requests, site.hung_up = [], threading.Event()
        site.host = f"127.0.0.1:{site.server_port}"
        site.url = f"http://{site.host}"
        threading.Thread(target=site.serve_forever, args=[0.02], daemon=True).start()
        yield site
        site.shutdown()


@pytest.fixture
def site(seer):
    """Its host is listed for the length of the test."""
    with _serve_site() as running, pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(seer.engine.settings), "image_hosts", [running.host])
        yield running


@pytest.fixture
def unlisted_site():
    with _serve_site() as running:
        yield running


def _serve_seer(**settings):
    return serve_fake(SeeingRunner(), model=str(smol_vlm_without_weights()), **LIMITS, **settings)


@pytest.fixture(scope="package")
def _seer():
    with _serve_seer() as server:
        yield server


@pytest.fixture
def seer(_seer):
    """It has SmolVLM's tokenizer and template, and the `LIMITS` above."""
    yield _seer
    _seer.runner.reset()


@pytest.fixture
def seer_with_tenants(tmp_path):
    (keys_file := tmp_path / "keys.toml").write_text(keys_text({"acme": "", "beta": ""}))
    with _serve_seer(keys_file=keys_file) as server:
        yield server
        server.runner.reset()
