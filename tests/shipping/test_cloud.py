"""`bentoml deploy` against a stand-in for BentoCloud's API, on loopback."""

import http.server
import io
import json
import tarfile
import threading

import pytest
import yaml

from tests.shipping.support import BENTOML, TOKENLINE, run
from tests.support.server import ROOT

pytestmark = pytest.mark.shipping


def record(**fields):
    """One object that has what BentoML requires of every kind of record."""
    texts = "uid resource_type description version image_build_status upload_status status"
    texts += " upload_finished_reason presigned_upload_url presigned_download_url kube_namespace"
    empty = ["updated_at", "deleted_at", "latest_bento", "latest_model", "latest_revision"]
    user = dict.fromkeys(["name", "email", "first_name", "last_name"], "test")
    base = dict.fromkeys(texts.split(), "") | dict.fromkeys(empty)
    base |= {"name": "test", "created_at": "2026-01-01T00:00:00Z", "labels": [], "creator": user}
    cluster = base | {"organization_name": "test"}
    return base | {"cluster": cluster, "transmission_strategy": "proxy"} | fields


def without_nulls(value):
    if not isinstance(value, dict):
        return value
    return {key: without_nulls(item) for key, item in value.items() if item is not None}


class Cloud(http.server.BaseHTTPRequestHandler):
    """Knows no record when asked, and takes whatever it is sent."""

    def do_GET(self):
        self.reply(404, {"error": "record not found"})

    def do_POST(self):
        body = json.loads(self.body())
        self.server.posted[self.path.partition("?")[0]] = body
        self.server.manifest = body.get("manifest") or self.server.manifest
        self.reply(200, record(**{key: body[key] for key in body.keys() & {"name", "manifest"}}))

    def do_PATCH(self):
        self.body()
        self.reply(200, record(manifest=self.server.manifest))

    def do_PUT(self):
        with tarfile.open(fileobj=io.BytesIO(self.body())) as archive:
            self.server.uploaded.update(archive.getnames())
        self.reply(200, {})

    def body(self):
        if "Content-Length" in self.headers:
            return self.rfile.read(int(self.headers["Content-Length"]))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def reply(self, status, body):
        content = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)


@pytest.fixture
def cloud():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Cloud) as server:
        server.posted, server.uploaded, server.manifest = {}, set(), None
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("kind", "name", "backend"), [("cpu", "tokenline", "auto"), ("gpu", "tokenline-gpu", "vllm")]
)
def test_deploying_uploads_the_bento_and_its_model_and_sends_the_file(
    voiced, home, cloud, kind, name, backend
):
    tag = run(*TOKENLINE, "build", voiced.model, "--name", name, "--backend", backend, env=home)
    account = {
        "BENTO_CLOUD_API_ENDPOINT": f"http://127.0.0.1:{cloud.server_port}",
        "BENTO_CLOUD_API_KEY": "test",
    }
    path = ROOT / f"deploy/bentocloud-{kind}.yaml"
    run(*BENTOML, "deploy", "-f", path, "--no-wait", env=home | account)

    sent = without_nulls(cloud.posted["/api/v2/deployments"])
    assert sent == yaml.safe_load(path.read_text()) | {"bento": tag, "dev": False}
    assert {"./src/service.py", "./model.safetensors"} <= cloud.uploaded
    image = cloud.posted[f"/api/v1/bento_repositories/{name}/bentos"]["manifest"]["image"]
    assert ("vllm" in image["python_requirements"]) == (kind == "gpu")
    assert ('torch-backend = "cpu"' in "".join(image["commands"])) == (kind == "cpu")
