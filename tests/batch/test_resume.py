import codecs
import resource
import signal
import subprocess
import sys
import threading
from contextlib import closing

import pytest

from tests.batch.kit import request, requests
from tests.support.fake import eventually
from tokenline.batch.output_file import OutputFile


def ids_of(lines):
    return sorted(line["custom_id"] for line in lines)


def test_an_output_that_is_cut_at_any_byte_keeps_exactly_its_whole_results(files, stub):
    files.write(request("東", prompt="北"), b"junk")
    files.run(server=stub)
    whole = files.output.read_bytes()
    for size in range(len(whole) + 1):
        files.output.write_bytes(whole[:size])
        with closing(OutputFile(files.output, files.input)) as output:
            kept = whole[: whole.rfind(b"\n", 0, size + 1) + 1]
            assert (files.output.read_bytes(), output.num_results) == (kept, kept.count(b"\n"))


def test_a_resumed_run_sends_only_what_is_missing_even_if_the_input_grew(files, stub):
    lines = requests(6)
    files.write(*lines[1:4])
    files.run(server=stub)
    resaved = codecs.BOM_UTF8 + files.output.read_bytes().replace(b"\n", b"\r\n\r\n")
    files.output.write_bytes(resaved + b'{"id":"batch_req_v1_12')
    files.write(*lines)
    assert "6 of 6 lines done, 0 with errors; this run did 3" in files.run(server=stub)
    assert sorted(stub.posts, key=str) == [line["body"] for line in lines]
    assert files.output.read_bytes().startswith(resaved)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda own: b"my notes", "line 1 is not a result"),
        (lambda own: b"x" * 10_000, "line 1 is not a result"),
        (lambda own: b'{"id":"batch_req_1","custom_id":"r0"}\n', "line 1 is not a result"),
        (lambda own: own[:50] + b"\n" + own, "line 1 is not a result"),
        (lambda own: own + own, "line 3 repeats its line 1"),
    ],
)
def test_an_output_with_anything_else_in_it_is_refused_and_kept(files, stub, change, cause):
    files.write(*requests(2))
    files.run(server=stub)
    files.output.write_bytes(content := change(files.output.read_bytes()))
    assert cause in files.run(server=stub, exit_code=1)
    assert files.output.read_bytes() == content


def test_the_output_of_another_input_with_the_same_custom_ids_is_refused_and_kept(files, stub):
    files.write(*requests(3))
    files.run(server=stub)
    files.output.write_bytes(content := files.output.read_bytes()[:-10])
    files.write(*(request(f"r{i}", prompt="Other") for i in range(3)))
    assert "2 of its results answer no line" in files.run(server=stub, exit_code=1)
    assert files.output.read_bytes() == content


def test_the_input_under_another_name_is_no_output(files, stub):
    files.write(*requests(1))
    files.output.hardlink_to(files.input)
    assert "is the input" in files.run(server=stub, exit_code=1)
    assert files.results() == requests(1)


def test_a_full_disk_leaves_whole_lines_and_the_run_resumes(files, stub):
    files.write(*requests(20))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        message = files.run(server=stub, exit_code=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot write" in message and f"({len(files.results())} of 20 lines done" in message
    files.run(server=stub)
    assert files.custom_ids() == ids_of(requests(20))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_a_run_keeps_others_out_and_resumes_after_a_signal(files, stub, number):
    released = threading.Event()

    def answer_even_lines(body):
        if int(body["prompt"].split()[1]) % 2:
            released.wait()
        return 200, body

    stub.answer = answer_even_lines
    files.write(*requests(20))
    with subprocess.Popen(
        [sys.executable, "-m", "tokenline", *files.arguments, "--endpoint", stub.url],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's `&` ignores it
    ) as process:
        try:
            eventually(lambda: stub.posts and files.output.read_bytes().count(b"\n") == 10)
            assert "another run is writing" in files.run(server=stub, exit_code=1)
            process.send_signal(number)
            printed = process.stderr.read()
        finally:
            released.set()
    if number != signal.SIGKILL:
        assert process.returncode == 130
        assert printed.splitlines()[-1].startswith("tokenline: interrupted (10 of 20 lines done")
        assert "Traceback" not in printed
    assert "this run did 10" in files.run(server=stub)
    assert files.custom_ids() == ids_of(requests(20))
