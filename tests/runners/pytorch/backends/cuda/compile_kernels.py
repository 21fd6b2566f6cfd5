"""Compiles every kernel for a GPU that is not there, and prints what each needs, as JSON.

It runs in a process of its own, without the interpreter. The kernels are reached through their
launchers, in real models' sizes, so Triton specialises them as it would on that GPU.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from runners.pytorch.backends.cuda.kernels import attention, lora, recurrent, rowwise
from runners.pytorch.model import PAGE_TOKENS, Span
from tests.gpu.kernels import CPU, Trial

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
# Llama 3.1 8B, gpt-oss, Gemma with a softcap, and Gemma 4's global layers.
ATTENTIONS = [
    (BF16, 32, 8, 128, {}),
    (F16, 64, 8, 64, {"window": 128, "sinks": torch.zeros(64)}),
    (BF16, 8, 4, 256, {"window": 1024, "softcap": 50.0}),
    (BF16, 32, 4, 512, {}),
    (F32, 32, 4, 512, {}),
]


def launch_all():
    spans = [Span(0, [0] * 3, 0, [0], 1, "adapter"), Span(1, [0], 0, [1], 1)]
    step = Trial(CPU, BF16).step(spans, {"adapter": [0]}, 1)

    def rows(width, dtype=BF16):
        return torch.empty(4, width, dtype=dtype)

    rowwise.add_and_norm(rows(4096), rows(4096), torch.empty(4096), 4096, 1e-5, 0)
    rowwise.add_and_norm(rows(1024), None, None, 128, 1e-5, 0)
    rowwise.rope(rows(4096), rows(32, F32), rows(32, F32), 256)
    for function in ("silu", "gelu_tanh", "sigmoid"):
        rowwise.gate(rows(14336), rows(14336), function)
    for dtype, heads, kv_heads, size, options in ATTENTIONS:
        pool = torch.empty(2, 2, PAGE_TOKENS, kv_heads, size, dtype=dtype)
        attention.attend(rows(heads * size, dtype), pool, step.full, 0.1, **options)
    pool = torch.empty(2, 2, PAGE_TOKENS, 8, 128, dtype=BF16)
    attention.store(rows(1024), rows(1024), pool, step.full)
    for dtype in (BF16, F32):
        a, b = torch.empty(1, 3, 16, 4096, dtype=dtype), torch.empty(1, 6144, 16, dtype=dtype)
        used, bounds = torch.empty(1, 3, dtype=torch.int32), torch.empty(4, dtype=torch.int32)
        stack = lora.Stack(a, b, used, bounds, 16, 4096)
        lora.add_lora(rows(4096, dtype), rows(6144, dtype), stack, step.tiles)
    weight, states = torch.empty(8192, 1, 4), torch.empty(2, 3, 8192)
    recurrent.convolve(rows(8192), weight, torch.empty(8192), states, step.runs)
    inputs = [rows(width) for width in (4096, 2048, 2048, 32, 32)]
    states = torch.empty(2, 32, 128, 128)
    recurrent.delta_rule(inputs, torch.empty(32), torch.empty(32), states, step.runs)


def main(capability):
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    run, compiled = triton.JITFunction.run, []

    def compile_only(self, *args, **options):
        kernel = run(self, *args, **options | {"warmup": True})
        sizes = {"shared_bytes": kernel.metadata.shared, "cubin_bytes": len(kernel.asm["cubin"])}
        compiled.append({"name": kernel.name, **sizes})

    triton.JITFunction.run = compile_only
    launch_all()
    print(json.dumps(compiled))


if __name__ == "__main__":
    main(int(sys.argv[1]))
