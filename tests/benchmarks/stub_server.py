"""Answers any completion at once, and writes its name and the prompt to a shared journal."""

import json
import os
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

port, journal, name = sys.argv[1:]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with Path(journal).open("a") as lines:
            print(json.dumps({"server": name, "pid": os.getpid()} | body), file=lines)
        usage = {
            "prompt_tokens": len(body["prompt"].split()) + (name == "miscounts"),
            "completion_tokens": body["max_tokens"] - (name == "stops-early"),
        }
        self.do_GET()
        self.wfile.write(f"data: {json.dumps({'usage': usage})}\n\n".encode())


if name != "crashes":
    HTTPServer(("127.0.0.1", int(port)), Handler).serve_forever()
