"""The playground's static files. They hold no secret, so they are served without a key.

Every URL is relative, redirects too, so that the page works behind a path prefix.
"""

from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse, RedirectResponse

_FOLDER = Path(__file__).parents[1] / "playground"
# Named here, as some systems' own tables give `.js` a type that browsers refuse to run.
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".mjs": "text/javascript",
    ".svg": "image/svg+xml",
}
_FILES = {
    "/chat" if file.name == "index.html" else f"/chat/{file.relative_to(_FOLDER).as_posix()}": file
    for file in _FOLDER.rglob("*")
    if file.suffix in _MEDIA_TYPES
}
_REDIRECTS = {"/": "chat", "/chat/": "../chat"}
_HEADERS = {
    # With trusted types and no policy, the browser refuses to parse any string as HTML.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # else an upgrade could mix old modules with new ones
}

PATHS = frozenset({*_FILES, *_REDIRECTS})
router = APIRouter(include_in_schema=False)


async def _serve(http: Request) -> Response:
    path = http.scope["route"].path
    if path in _REDIRECTS:
        return RedirectResponse(_REDIRECTS[path])
    file = _FILES[path]
    return FileResponse(file, headers=_HEADERS, media_type=_MEDIA_TYPES[file.suffix])


for _path in PATHS:
    router.add_api_route(_path, _serve, methods=["GET", "HEAD"])
