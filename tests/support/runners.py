"""A tiny model with a real tokenizer, and ways to drive any runner on it."""

import asyncio
import json
import time
from dataclasses import dataclass
from pathlib import Path

import tokenizers
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.support import models
from tests.support.adapters import read_adapter
from tests.support.stepping import random_ids
from tokenline.contract import Job, RunnerConfig, Sampling

CONTEXT = 320
EOS = 2
SPECIALS = [b"<pad>", b"<s>", b"</s>"]
MERGES = [(b'"', b":"), (b",", b" "), (b"n", b"a"), (b"m", b"e"), (b" ", b" ")]


class Bytes:
    """The tiny model's vocabulary: every byte, and a few pairs."""

    special_ids = range(len(SPECIALS))
    pieces = (*SPECIALS, *(bytes([byte]) for byte in range(256)), *(a + b for a, b in MERGES))


def byte_tokenizer():
    letters = bytes_to_unicode()

    def spell(piece):
        return "".join(letters[byte] for byte in piece)

    vocab = {spell(piece): token for token, piece in enumerate(Bytes.pieces)}
    merges = [(spell(a), spell(b)) for a, b in MERGES]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


@dataclass
class Tiny:
    """The model's folder, adapters by name, and the reference for each (None is the base)."""

    folder: Path
    adapter_folders: dict
    adapters: dict
    references: dict

    @classmethod
    def make(cls, root):
        folder = models.save_tiny_model(root / "model", tokenizer=byte_tokenizer())
        # No runner may take its sampling from here.
        defaults = {"do_sample": True, "top_k": 1, "repetition_penalty": 5.0, "max_new_tokens": 2}
        (folder / "generation_config.json").write_text(
            json.dumps({"eos_token_id": EOS, **defaults})
        )
        kinds = {
            "plain": {},
            "uneven": {
                "target_modules": ["v_proj", "up_proj", "o_proj"],
                "rank_pattern": {"v_proj": 3},
                "alpha_pattern": {"up_proj": 4},
                "use_rslora": True,
            },
        }
        folders = {
            name: models.save_adapter(folder, root / name, seed=seed, **options)
            for seed, (name, options) in enumerate(kinds.items())
        }
        adapters = {name: read_adapter(path) for name, path in folders.items()}
        references = {name: models.load_reference(folder, path) for name, path in folders.items()}
        return cls(folder, folders, adapters, {None: models.load_reference(folder), **references})

    def config(self, **settings):
        usual = {
            "model": str(self.folder),
            "dtype": "float32",
            "max_model_len": CONTEXT,
            "max_num_seqs": 8,
            "kv_cache_bytes": 16 << 20,
            "max_lora_rank": 8,
        }
        return RunnerConfig(**usual | settings)

    def digest(self, name):
        return name and self.adapters[name].digest


def prompt(length, seed=0):
    return random_ids(length, seed, vocab_size=len(Bytes.pieces))


def job(prompt_ids, max_tokens=8, *, end_ids=(), adapter=None, grammar=None, **sampling):
    """Greedy, unless told otherwise."""
    return Job(
        prompt_ids=prompt_ids,
        max_tokens=max_tokens,
        end_ids=frozenset(end_ids),
        adapter=adapter,
        grammar=grammar,
        sampling=Sampling(**{"temperature": 0.0, **sampling}),
    )


@dataclass
class Result:
    steps: list

    @property
    def ids(self):
        return [token for step in self.steps for token in step.token_ids]

    @property
    def logprobs(self):
        return [entry for step in self.steps for entry in step.logprobs]

    @property
    def scores(self):
        return [entry.logprob for entry in self.logprobs]

    @property
    def finish_reason(self):
        return self.steps[-1].finish_reason


async def run(runner, job):
    await runner.check(job)
    steps = [step async for step in runner.generate(job)]
    assert steps[-1].finish_reason
    assert not any(step.finish_reason for step in steps[:-1])
    assert not any(step.cached_tokens or step.prompt_logprobs for step in steps[1:])
    return Result(steps)


async def run_together(runner, jobs):
    return await asyncio.gather(*(run(runner, job) for job in jobs))


async def eventually(condition, seconds=400):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.02)
