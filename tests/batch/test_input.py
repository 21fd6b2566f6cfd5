import codecs
import json
import os

from tests.batch.kit import request, requests
from tokenline.batch import input_file, job

BAD_LINES = [
    (b"not json", None, "invalid_json", "not valid JSON"),
    (b"not json", None, "invalid_json", "not valid JSON"),
    (b"[1]", None, "invalid_json", "a JSON object"),
    (b'{"custom_id": "cut", "url": "/v1/co', "cut", "invalid_json", "not valid JSON"),
    (b'{"custom_id": "latin", "body": "caf\xe9"}', "latin", "invalid_json", "not UTF-8"),
    (b'{"custom_id": "\\ud83e"}', None, "invalid_json", "lone surrogate"),
    (request("nan", temperature=float("nan")), "nan", "invalid_json", "temperature is NaN"),
    (b'{"custom_id": "deep", "body": ' + b"[" * 3000, "deep", "limit_exceeded", "too deep"),
    (request("long", prompt="x" * 20_000), "long", "body_too_large", "limit of 5000 bytes"),
    (request(None), None, "missing_field", "custom_id is needed"),
    (request(7), None, "invalid_value", "custom_id should be a string"),
    (request("good"), None, "duplicate_custom_id", "'good' is already used by line 1"),
    (request("good"), None, "duplicate_custom_id", "'good' is already used by line 1"),
    (request("admin", "/v1/load_lora_adapter"), "admin", "no_route", "/v1/load_lora_adapter"),
    (request("list", ["/v1/completions"]), "list", "no_route", "url should be"),
    (request("get") | {"method": "GET"}, "get", "wrong_method", "POST"),
    (request("bare") | {"body": "Hi"}, "bare", "invalid_value", "body should be"),
    (request("stream", stream=True), "stream", "unsupported_value", "stream cannot"),
    (request("later", background=True), "later", "unsupported_value", "background cannot"),
]


def test_each_bad_line_becomes_one_error_line_and_stays_one(files, stub, monkeypatch):
    monkeypatch.setattr(input_file, "MAX_LINE_BYTES", 5000)
    files.write(request("good"), b"", *(line for line, *_ in BAD_LINES), request("last"))
    files.run(server=stub)
    results = files.results()
    errors = [result for result in results if result["error"]]
    for number, (result, expected) in enumerate(zip(errors, BAD_LINES, strict=True), 3):
        _, custom_id, code, cause = expected
        error = result["error"]
        assert (result["custom_id"], result["response"]) == (custom_id, None)
        assert (error["code"], error["line"]) == (code, number)
        assert error["message"].startswith(f"line {number}: ") and cause in error["message"]
    assert len({result["id"] for result in results}) == len(BAD_LINES) + 2
    assert len(stub.posts) == 2

    kept = files.output.read_bytes().splitlines(keepends=True)[::2]
    files.output.write_bytes(b"".join(kept))
    files.run(server=stub)
    assert sorted(files.results(), key=str) == sorted(results, key=str)


def test_a_bom_crlf_and_blank_lines_change_nothing(files, stub):
    lines = [json.dumps(line, ensure_ascii=False).encode() for line in requests(3)]
    lines.append(json.dumps(request("odd", prompt="a\u2028b\x85"), ensure_ascii=False).encode())
    files.write(*lines)
    files.run(server=stub)
    clean = sorted(files.results(), key=str)
    files.input.write_bytes(codecs.BOM_UTF8 + b"\r\n \t\r\n\r\n".join(lines))
    assert files.run(server=stub).endswith("4 of 4 lines done, 0 with errors")
    files.output.unlink()
    files.run(server=stub)
    assert sorted(files.results(), key=str) == clean
    assert files.bodies()["odd"] == {"prompt": "a\u2028b\x85"}


def test_an_input_that_cannot_be_read_is_one_line_and_makes_no_output(files, stub):
    assert "No such file" in files.run(server=stub, exit_code=1)
    files.input.write_text(json.dumps(request("a")), "utf-16")
    assert "save it as UTF-8" in files.run(server=stub, exit_code=1)
    files.input.unlink()
    os.mkfifo(files.input)
    assert "regular file" in files.run(server=stub, exit_code=1)
    assert not files.output.exists()


def test_open_requests_are_limited_in_number_and_in_bytes(files, stub, monkeypatch):
    def num_open_at_most(*flags):
        counts = []

        def answer(body):
            counts.append(len(stub.posts) - files.output.read_bytes().count(b"\n"))
            return 200, body

        stub.answer, stub.posts = answer, []
        files.output.unlink(missing_ok=True)
        files.run(*flags, server=stub)
        return max(counts)

    files.write(*requests(30))
    assert num_open_at_most("--concurrency", "2") <= 2
    monkeypatch.setattr(job, "MAX_OPEN_BYTES", 1)
    assert num_open_at_most() == 1
