import pytest
import torch

from runners.pytorch.backends.cuda.kernels import attention
from tests.gpu.kernels import CPU, KERNEL_CASES

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore:overflow encountered in exp")]


# The interpreter's bfloat16 is wrong, so that type is only compiled here.
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", KERNEL_CASES)
def test_a_kernel_equals_the_reference(name, dtype):
    KERNEL_CASES[name](CPU, dtype)


def test_decoding_in_more_splits_than_there_are_blocks_of_keys(monkeypatch):
    monkeypatch.setattr(attention, "decode_splits", lambda *_: 7)
    KERNEL_CASES["attention with sinks"](CPU, torch.float32)
    KERNEL_CASES["grouped attention"](CPU, torch.float32)
