"""The guide to serving fine-tunes, run as it is written, in one shell."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.manual import blocks
from tests.support.server import free_port


def run_in_one_shell(steps, folder):
    """Return what each step printed. Only the port differs from what a reader would type."""
    port = free_port()
    script = "echo; echo END-OF-STEP\n".join(steps).replace(":3000", f":{port}")
    script = script.replace("tokenline serve", f"tokenline serve --port {port}")
    environment = {k: v for k, v in os.environ.items() if not k.startswith("TOKENLINE_")} | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "TOKENLINE_ENDPOINT": f"127.0.0.1:{port}",
    }
    with subprocess.Popen(
        ["bash", "-ec", script + "wait\n"],
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as shell:
        try:
            printed, _ = shell.communicate(timeout=600)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)  # a failed step leaves the server running
    assert shell.returncode == 0, printed
    return printed.split("END-OF-STEP\n")


@pytest.mark.slow
def test_the_guide_to_fine_tunes_does_what_it_says(smol_adapters, tmp_path):
    (tmp_path / "examples/adapters").mkdir(parents=True)
    for name, folder in zip(("butler", "pirate"), smol_adapters.values(), strict=True):
        (tmp_path / "examples/adapters" / name).symlink_to(folder)

    printed = run_in_one_shell(blocks("docs/guides/fine-tunes.md", "sh"), tmp_path)

    _, _, released, staged, canary, rolled_back, _, as_acme, as_globex, usage, _ = printed
    assert "acme-support@1 has 100% of the traffic" in released
    assert "acme-support@2 has 0% of the traffic" in staged
    assert "x-adapter-digest" in canary.lower()
    assert re.findall(r"\d+%", rolled_back)[-2:] == ["100%", "0%"]
    assert "acme-sales@1" in as_acme
    assert json.loads(as_globex)["error"]["code"] == "model_not_found"
    used = {(row["tenant"], row["adapter"]) for row in json.loads(usage)["data"]}
    assert used == {(None, "acme-support"), ("acme", "acme-support")}
