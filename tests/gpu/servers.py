"""The three servers of the benchmark, on random weights and with no tokenizer.

Each is a context manager for `generate(prompts, num_tokens, adapters=0)`, which samples at
temperature 1 with no end token, and returns how many tokens it wrote.
"""

import contextlib
import math
import os
import tempfile

import torch
import transformers

from runners.pytorch import ops
from runners.pytorch.backends.cuda import load_on_cuda
from runners.pytorch.loop.pages import pages_for
from runners.pytorch.models import build_graph
from tests.gpu.models import Loop, random_adapter
from tokenline.contract import Job, RunnerConfig

ADAPTER_RANK = 16


class RandomCheckpoint:
    """Makes each tensor on the device when it is asked for, as transformers would initialise it."""

    def __init__(self, graph, device, dtype):
        self._shapes, self._options = graph.tensors, {"device": device, "dtype": dtype}
        self.stored_names = frozenset(graph.tensors)
        self.is_tied = graph.head.tied_to is not None

    def __contains__(self, name):
        return name in self._shapes

    def stored(self, name):
        tensor = torch.ones(self._shapes[name], **self._options)
        return tensor.normal_(0, 0.02) if tensor.ndim > 1 else tensor

    __getitem__ = stored


def bytes_per_token(config, dtype):
    """The weights that one stream's step reads: every linear layer, and the head."""
    linears = build_graph(config).all(ops.Linear)
    return dtype.itemsize * sum(math.prod(shape) for op in linears for shape in op.tensors.values())


@contextlib.contextmanager
def tokenline(config, device, dtype, clients, length):
    graph, settings = build_graph(config), RunnerConfig(model="", device=str(device))
    model = load_on_cuda(settings, graph, RandomCheckpoint(graph, device, dtype), length, dtype)
    assert model, "the CUDA back end failed at its start"
    loop, digests = Loop(model, clients * pages_for(length)), []

    def generate(prompts, num_tokens, adapters=0):
        while len(digests) < adapters:
            model.load_adapter(adapter := random_adapter(graph, len(digests), ADAPTER_RANK, 0.01))
            digests.append(adapter.digest)
        choices = digests[:adapters] or [None]
        jobs = [
            Job(prompt_ids=ids, max_tokens=num_tokens, adapter=choices[index % len(choices)])
            for index, ids in enumerate(prompts)
        ]
        return sum(len(step.token_ids) for steps in loop.run(jobs) for step in steps)

    yield generate


@contextlib.contextmanager
def continuous_batching(config, device, dtype, clients, length):
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    options = {
        "generation_config": transformers.GenerationConfig(do_sample=True, top_k=0, eos_token_id=-1)
    }
    if device.type == "cpu":  # or it sizes its cache by the machine's memory
        sizes = transformers.ContinuousBatchingConfig(num_blocks=2 * clients, max_batch_tokens=64)
        options["continuous_batching_config"] = sizes
    with model.continuous_batching_context_manager(**options, timeout=5) as manager:

        def generate(prompts, num_tokens):
            manager.add_requests(prompts, max_new_tokens=num_tokens)
            lengths = []
            while len(lengths) < len(prompts):
                if (result := manager.get_result(timeout=1)) and result.is_finished():
                    assert not result.error, result.error
                    lengths.append(len(result.generated_tokens))
                assert result or manager.is_running(), "its thread ended"
            return sum(lengths)

        yield generate


@contextlib.contextmanager
def vllm(config, device, dtype, clients, length):
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    from vllm import LLM, SamplingParams

    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        sizes = {"max_num_seqs": clients, "max_model_len": length}
        llm = LLM(folder, load_format="dummy", skip_tokenizer_init=True, dtype=dtype, **sizes)

        def generate(prompts, num_tokens):
            options = SamplingParams(max_tokens=num_tokens, ignore_eos=True, detokenize=False)
            requests = [{"prompt_token_ids": ids} for ids in prompts]
            replies = llm.generate(requests, options, use_tqdm=False)
            return sum(len(reply.outputs[0].token_ids) for reply in replies)

        yield generate


SERVERS = {"tokenline": tokenline, "transformers": continuous_batching, "vllm": vllm}
