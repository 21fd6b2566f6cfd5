"""A scripted server with tenants. A tenant's key is its name and `-key`."""

import hashlib

import httpx
import pytest

from tests.support.fake import serve_fake

TENANTS = {
    "acme": 'adapters = ["acme-*", "shared"]\nmay_push = true\nmay_push_templates = true',
    "beta": 'adapters = ["beta-*", "shared"]\nmay_push = true',
    "reader": 'adapters = ["reader-*", "shared"]',
    "narrow": "max_sequences = 2",
    "metered": "tokens_per_minute = 6",
    "counted": 'adapters = ["shared"]',
}


def keys_text(tenants):
    digests = {name: hashlib.sha256(f"{name}-key".encode()).hexdigest() for name in tenants}
    return "".join(
        f'[tenants.{name}]\nkey_sha256 = "{digests[name]}"\n{fields}\n'
        for name, fields in tenants.items()
    )


@pytest.fixture(scope="package")
def _service(tmp_path_factory, adapter_folder):
    (keys_file := tmp_path_factory.mktemp("tenants") / "keys.toml").write_text(keys_text(TENANTS))
    adapters = ",".join(f"{name}={adapter_folder}" for name in ("acme-secret", "shared"))
    settings = {"admin_key": "admin-key", "api_key": "api-key", "adapters": adapters}
    with serve_fake(keys_file=keys_file, **settings) as server:
        yield server


@pytest.fixture
def service(_service):
    yield _service
    _service.runner.reset()


@pytest.fixture
def call(service):
    """`call("acme", "POST /v1/stream", body)`. A body of bytes is sent as a tar."""
    with httpx.Client(base_url=service.url, timeout=300, headers={"Connection": "close"}) as client:

        def call(who, route, body=None, *, stream=False):
            headers = {"Authorization": f"Bearer {who}-key"} if who else {}
            content = {"json": body}
            if isinstance(body, bytes):
                headers["Content-Type"], content = "application/x-tar", {"content": body}
            request = client.build_request(*route.split(), headers=headers, **content)
            return client.send(request, stream=stream)

        yield call
