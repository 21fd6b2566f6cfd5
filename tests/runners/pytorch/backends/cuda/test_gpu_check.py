"""`make gpu-check`, as far as it goes without a GPU."""

import os
import subprocess
import sys

import pytest

from tests.gpu.table import render

pytestmark = pytest.mark.triton

# What tokenline depends on, and torch, triton and transformers do not bring.
ABSENT = ["accelerate", "bentoml", "fastapi", "gguf", "llguidance", "llvmlite", "numba", "peft"]
ABSENT += ["psutil", "pydantic", "pytest", "vllm"]


def test_a_dry_run_needs_only_torch_triton_and_transformers(tmp_path):
    hide = f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))"
    (tmp_path / "sitecustomize.py").write_text(hide)
    command = [sys.executable, "-m", "tests.gpu", "--dry-run", "--out", tmp_path, "--seconds=1500"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    logs = "\n".join(path.read_text() for path in tmp_path.glob("*.log"))
    table = (tmp_path / "gpu-check.md").read_text()
    assert done.returncode == 0 and "failed" not in table, table + logs
    assert "3 of 3 tests passed" in table and "vllm is not installed" in table
    assert table.count("not measured") == 2


def test_the_table_names_failures_and_missed_targets():
    rates = {"tokenline": 1200, "transformers": 1000, "vllm": 1250}
    results = [
        {"shape": "8B", "server": s, "load": "64 clients", "rate": r} for s, r in rates.items()
    ]
    results += [{"test": "rope", "error": "wrong"}, {"test": "norm", "error": None}]
    table = render("a GPU", results, [])
    assert "1 of 2 tests passed" in table and "rope FAILED: wrong" in table
    assert "64 clients, of transformers | 120% | 150% | missed" in table
    assert "64 clients, of vLLM | 96% | 95% | met" in table
