"""A model hub on loopback, with the routes and error headers that huggingface_hub relies on."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest

TOKEN = "hf_granted"
_ROUTE = re.compile(
    r"(/api/models)?/(?P<repo>[^/]+/[^/]+)"
    r"(/(?P<verb>revision|tree|resolve)/(?P<revision>[^/]+)(/(?P<file>.+))?)?"
)


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # {repo: {revision or commit: (commit, files)}}
        self.gated = set()
        self.fetched = set()

    def push(self, repo, files, revision="main"):
        """`files` maps names to bytes, or to values that are stored as JSON. Gives the commit."""
        files = {k: v if isinstance(v, bytes) else json.dumps(v).encode() for k, v in files.items()}
        commit = hashlib.sha1(
            repr([(k, _digest(v)) for k, v in files.items()]).encode()
        ).hexdigest()
        self.repos.setdefault(repo, {}).update(dict.fromkeys([revision, commit], (commit, files)))
        return commit


def _digest(data):
    return hashlib.sha1(data).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self._answer(self.server)
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def _answer(self, hub):
        route = _ROUTE.fullmatch(urlsplit(self.path).path)
        if not route or route["repo"] not in hub.repos:
            return 401, {"X-Error-Code": "RepoNotFound"}, {}
        repo, revision = route["repo"], unquote(route["revision"] or "main")
        if revision not in hub.repos[repo]:
            return 404, {"X-Error-Code": "RevisionNotFound"}, {}
        commit, files = hub.repos[repo][revision]
        if route["verb"] == "tree":
            entries = [{"path": k, "size": len(v), "oid": _digest(v)} for k, v in files.items()]
            return 200, {}, [{"type": "file", **entry} for entry in entries]
        if route["verb"] != "resolve":
            return (
                200,
                {},
                {"id": repo, "sha": commit, "siblings": [{"rfilename": k} for k in files]},
            )
        # As on the real hub, a gated repository shows its listing to anyone.
        if repo in hub.gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return 401, {"X-Error-Code": "GatedRepo"}, {}
        name = unquote(route["file"])
        if name not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, {}
        hub.fetched.add(name)
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{_digest(files[name])}"'}, files[name]

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serve_hub(cache):
    """Points this process's huggingface_hub at a new hub, an empty cache and no token."""
    with Hub() as hub, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        constants = huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "ENDPOINT", hub.url)
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_TOKEN_PATH", str(cache / "no-token"))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.delenv("HF_TOKEN", raising=False)
        try:
            yield hub
        finally:
            hub.shutdown()
