"""Writes a batch's input, runs the command, and reads its output."""

import json

from typer.testing import CliRunner

from tokenline.cli import app


def request(custom_id, url="/v1/completions", **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body or {"prompt": "Hi"}}


def requests(count):
    return [request(f"r{i}", prompt=f"Number {i}") for i in range(count)]


class Files:
    def __init__(self, folder):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.arguments = ["batch", str(self.input), "--output", str(self.output)]

    def write(self, *lines):
        encoded = (x if isinstance(x, bytes) else json.dumps(x).encode() for x in lines)
        self.input.write_bytes(b"".join(line + b"\n" for line in encoded))

    def run(self, *flags, server=None, exit_code=0, **options):
        """The one line that the command prints."""
        arguments = [*self.arguments, *flags, *(["--endpoint", server.url] if server else [])]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False, **options)
        assert (result.exit_code, result.stdout) == (exit_code, ""), result.stderr
        return result.stderr.splitlines()[-1]

    def results(self):
        return [json.loads(line) for line in self.output.read_text("utf-8").splitlines()]

    def custom_ids(self):
        return sorted((result["custom_id"] for result in self.results()), key=str)

    def bodies(self):
        return {result["custom_id"]: result["response"]["body"] for result in self.results()}
