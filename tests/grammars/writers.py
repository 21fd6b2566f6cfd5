"""Stand-ins for a constraint's `write_lark`. They run in the sandbox, so they import little."""

import os
import time
from pathlib import Path

from tokenline.errors import BadRequestError
from tokenline.text.constraint import plain_json_lark


def note_pid(path, schemas):
    with Path(path).open("a") as file:
        print(os.getpid(), file=file)
    return plain_json_lark(schemas)


def hang(path, schemas):
    note_pid(path, schemas)
    time.sleep(600)


def spin(schemas):
    while True:
        pass


def hog_memory(schemas):
    bytearray(600 << 20)
    return plain_json_lark(schemas)


def spin_then_hang(path, schemas):
    while time.process_time() < 0.15:
        pass
    hang(path, schemas)


def refuse(schemas):
    raise BadRequestError("not this tool", param="tools")


def break_down(schemas):
    raise KeyError("a bug of ours")
