"""Activated LoRA against peft's `generate`, in a mixed batch, on every back end."""

import functools

import pytest
import torch

from adapters.blend import blend
from adapters.folder import read_folder
from runners.pytorch.fallback.unpacked import Caching, UnpackedModel
from tests.support.adapters import read_adapter
from tests.support.lora import load_on_graph, load_served, save_base, train
from tests.support.models import load_reference
from tests.support.stepping import random_ids
from tests.support.toy import Rig
from tokenline.contract import Job, Sampling
from tokenline.errors import AdapterError, UnsupportedError

INVOCATION = [300, 301, 302]
ACTIVATED = {"alora_invocation_tokens": INVOCATION, "task_type": "CAUSAL_LM"}
CONTEXT = random_ids(70, vocab_size=200)
PROMPTS = [
    [*CONTEXT, *INVOCATION, 5, 6],
    [*CONTEXT[:9], *INVOCATION, *CONTEXT[:52], *INVOCATION],  # the last, at a page's start
    [*INVOCATION, 7],
    [*CONTEXT, *INVOCATION[:2]],  # absent
]


def unpaged(base, caching):
    packed = load_served(base)
    model = UnpackedModel(load_reference(base), packed.info, packed.device)
    model.caching = caching
    return model


BACK_ENDS = {
    "compiled": functools.partial(load_on_graph, path="compiled"),
    "reference": functools.partial(load_on_graph, path="reference"),
    "packed": load_served,
    **{each.name: functools.partial(unpaged, caching=each) for each in Caching},
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("base"), "llama")


@pytest.fixture(scope="module")
def cases(base, tmp_path_factory):
    """(adapter, prompt, peft's ids, their logprobs)"""
    made = []
    for seed, kind in enumerate([ACTIVATED, {**ACTIVATED, "lora_bias": True}, {}]):
        folder = tmp_path_factory.mktemp("adapter")
        reference = train(base, folder, seed, **kind)
        for prompt in PROMPTS[: 1 if seed else None]:
            output = reference.generate(
                input_ids=torch.tensor([prompt]),
                max_new_tokens=4,
                do_sample=False,
                eos_token_id=None,
                output_logits=True,
                return_dict_in_generate=True,
            )
            best = torch.cat(output.logits).log_softmax(-1).max(-1)
            made.append((read_adapter(folder), prompt, best.indices.tolist(), best.values.tolist()))
    return made


@pytest.mark.filterwarnings("ignore::peft.utils.warning.PeftWarning")
@pytest.mark.parametrize("load", BACK_ENDS.values(), ids=BACK_ENDS)
def test_each_prompt_gets_what_peft_generates(base, cases, load):
    rig, tasks = Rig(load(base)), []
    for adapter, prompt, *_ in cases:
        rig.model.load_adapter(adapter)
        options = Sampling(temperature=0, logprobs=0)
        job = Job(prompt_ids=prompt, max_tokens=4, adapter=adapter.digest, sampling=options)
        tasks.append(rig.add(job, adapter.invocation_ids))
    rig.run()
    rig.model.close()
    for task, (*_, ids, logprobs) in zip(tasks, cases, strict=True):
        assert rig.ids(task) == ids
        assert [each.logprob for each in rig.logprobs(task)] == pytest.approx(logprobs, abs=2e-3)


def test_what_would_apply_before_the_invocation_is_refused(base, tmp_path):
    train(base, tmp_path, 0, modules_to_save=["lm_head"], **ACTIVATED)
    with pytest.raises(AdapterError, match="an activated LoRA cannot have replaced weights"):
        read_adapter(tmp_path)


def test_the_invocation_is_in_the_digest_and_a_blends_parts_must_share_it(base, tmp_path):
    parts = {}
    for name, seed, kind in ("a", 0, ACTIVATED), ("b", 1, ACTIVATED), ("plain", 0, {}):
        train(base, tmp_path / name, seed, **kind)
        parts[name] = read_folder(tmp_path / name, max_bytes=1 << 30)
    assert parts["a"].adapter.digest != parts["plain"].adapter.digest
    weights = dict.fromkeys(parts, 0.5)
    with pytest.raises(UnsupportedError, match="same invocation"):
        blend(parts, weights)
    del parts["plain"]
    assert list(blend(parts, weights).adapter.invocation_ids) == INVOCATION
