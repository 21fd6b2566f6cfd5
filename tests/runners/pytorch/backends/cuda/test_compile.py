import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from runners.pytorch.backends.cuda import kernels

pytestmark = pytest.mark.triton

# What one block of threads may have, by compute capability.
SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_kernel_compiles_and_fits_shared_memory(capability):
    command = [sys.executable, "-m", f"{__package__}.compile_kernels", str(capability)]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    compiled = json.loads(done.stdout)

    source = "".join(path.read_text() for path in Path(kernels.__file__).parent.glob("*.py"))
    launched = set(re.findall(r"^ +(_[a-z_]+)\[", source, re.MULTILINE))
    assert {each["name"] for each in compiled} == launched
    for each in compiled:
        assert each["cubin_bytes"] and each["shared_bytes"] <= SHARED_BYTES[capability], each
