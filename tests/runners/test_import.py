"""What importing the runners settles for the whole process."""

import subprocess
import sys

import pytest
import torch

# The race is too rare to wait for. MKL's debug variable gives the state that the losing thread
# sees on an Intel CPU, and like the race it has no effect once MKL has detected the CPU.
WORST_COSINE = """
import os, numpy, torch, {module}
os.environ["MKL_VML_DEBUG_CPU_TYPE"] = "9"
angles = torch.arange(512.0)
print(abs(angles.cos().numpy() - numpy.cos(angles.double().numpy())).max())
"""


def worst_cosine(module):
    command = [sys.executable, "-c", WORST_COSINE.format(module=module)]
    return float(subprocess.check_output(command))


@pytest.mark.skipif(
    "Version 2024.2" not in torch.__config__.show() or not torch.cpu.get_capabilities().get("avx2"),
    reason="the race is in MKL 2024.2, and its inexact kernels need AVX2",
)
def test_a_rotary_table_cannot_get_mkls_inexact_cosines():
    assert worst_cosine("torch") > 1e-5
    assert worst_cosine("runners") < 1e-6
