"""What a CUDA graph needs of a decoding step: the same work, on the same memory, each time."""

import dataclasses

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import InterpretedFunction

from runners.pytorch.backends.cuda.decode_graphs import DecodeGraphs
from runners.pytorch.model import Span
from tests.gpu.kernels import CPU
from tests.gpu.models import cuda_model, random_adapter, read
from tests.gpu.sampling import OPTIONS, draw_for
from tests.support.families import save_family
from tests.support.stepping import attach_dirty_pool

pytestmark = pytest.mark.triton

# Each of these waits for the device, or has a size that depends on values there.
READS_BACK = ("_local_scalar_dense", "item", "is_nonzero", "nonzero", "masked_select", "unique")
READS_BACK += ("_unique2", "equal", "bincount", "repeat_interleave")


class Trace(TorchDispatchMode):
    """Lists PyTorch's operations and Triton's launches, which it skips, with their arguments.

    Memory from outside goes by its address. Memory made on the way goes by the order of making,
    as a graph fixes that.
    """

    def __init__(self, monkeypatch):
        super().__init__()
        self.calls, self._made, self._patch = [], {}, monkeypatch.context()

    def __enter__(self):
        patch = self._patch.__enter__()
        patch.setattr(InterpretedFunction, "run", lambda *a, **k: self._note(*a, **k))
        for name in ("tolist", "numpy"):
            patch.setattr(torch.Tensor, name, lambda _, name=name: pytest.fail(f"it calls {name}"))
        return super().__enter__()

    def __exit__(self, *details):
        super().__exit__(*details)
        self._patch.__exit__(*details)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        tensors = [x for x in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        assert name not in READS_BACK
        assert name not in ("index", "index_put_") or torch.bool not in (x.dtype for x in tensors)
        self._note(function, *args, **kwargs or {})
        result = function(*args, **kwargs or {})
        for each in filter(torch.is_tensor, pytree.tree_leaves(result)):
            if _address(each) not in map(_address, tensors):
                self._made.setdefault(_address(each), (len(self._made), each))
        return result

    def _note(self, *args, **options):
        def describe(x):
            place = self._made.get(_address(x), [_address(x)])[0]
            return str((place, x.storage_offset(), x.shape, x.stride(), x.dtype))

        self.calls.append(pytree.tree_map_only(torch.Tensor, describe, (args, options)))


def _address(tensor):
    return tensor.untyped_storage().data_ptr()


def decoding(mix, start):
    pages = range(len(mix), len(mix) + 9)
    return [
        Span(row, [start], start + row, pages, 1, digest, window_pages=pages, state=row)
        for row, digest in enumerate(mix)
    ]


@pytest.mark.parametrize("family", ["llama", "gemma4", "qwen3_5_moe", "lfm2", "phi4", "gpt_oss"])
def test_a_replay_does_not_change_with_its_rows_or_their_adapters(tmp_path, monkeypatch, family):
    model = cuda_model(save_family(tmp_path, family), CPU)
    attach_dirty_pool(model, 20)
    graph, _ = read(tmp_path)
    adapters = [random_adapter(graph, seed, rank) for seed, rank in enumerate([1, 16, 17, 40])]
    for adapter in adapters:
        model.load_adapter(adapter)
    a, b, c, d = (adapter.digest for adapter in adapters)
    traces, replay = [], DecodeGraphs.replay

    def traced(self, size):
        with Trace(monkeypatch) as trace:
            logits = replay(self, size)
        traces.append(trace.calls)
        return logits

    monkeypatch.setattr(DecodeGraphs, "replay", traced)
    mixes = [[None] * 8, [a] * 5, [a, b, None, c, a, b, c], [d, d, None, b, d, b]]
    for index, mix in enumerate(mixes):
        model.forward(decoding(mix, 70 * index))
    assert traces == [traces[0]] * len(mixes)
    launched = {call[0].fn.__name__ for call, _ in traces[0] if hasattr(call[0], "fn")}
    assert launched >= {"_norm", "_store", "_attend", "_merge", "_shrink", "_expand"}


def test_nothing_is_read_back_from_launch_to_sample(tmp_path, monkeypatch):
    model = cuda_model(save_family(tmp_path, "qwen3_5_moe", vocab_size=700), CPU)
    attach_dirty_pool(model, 20)
    model.load_adapter(adapter := random_adapter(read(tmp_path)[0], 0, 5))
    draws = [draw_for(options, row, logprobs=3) for row, options in enumerate(OPTIONS.values())]
    draws[0] = dataclasses.replace(draws[0], allowed=np.ones(700, dtype=bool))
    spans = decoding([adapter.digest, None] * 4, 3)
    spans[1] = dataclasses.replace(spans[1], last_row=2)
    prompt = dataclasses.replace(spans[0], token_ids=[4] * 20)
    for step in (spans, [prompt, *spans[1:]]):
        with Trace(monkeypatch) as trace:
            picks = model.sample(model.launch(step, torch.arange(3)), draws)
        assert trace.calls and len(picks.collect()) == len(draws)
