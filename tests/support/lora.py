"""Adapters that peft trains and saves, and a comparison of a model with peft."""

import dataclasses
from unittest import mock

import peft
import torch
import transformers

from runners.pytorch.fallback.choose import load_fallback
from runners.pytorch.load import load_model
from runners.pytorch.model import Span
from tests.support.adapters import read_adapter
from tests.support.models import load_reference, save_tiny_model
from tests.support.stepping import attach_dirty_pool, random_ids
from tokenline.contract import RunnerConfig

QV = ["q_proj", "v_proj"]
ENDS = ["embed_tokens", "lm_head"]
BIASED = {"attention_bias": True}


def save_base(folder, family, **config):
    """Weights that 16 bits hold, with biases and norms moved from their neutral values."""
    if family == "t5":
        sizes = {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2, "num_heads": 4}
        torch.manual_seed(0)
        made = transformers.T5Config(vocab_size=512, decoder_start_token_id=0, **sizes)
        model = transformers.T5ForConditionalGeneration(made)
    else:
        model = load_reference(save_tiny_model(folder, family, **config))
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += torch.randn_like(parameter) * 0.1
    model.bfloat16().save_pretrained(folder)
    return folder


def load_served(base, **settings):
    config = RunnerConfig(model=str(base), **{"dtype": "float32", "device": "cpu", **settings})
    return load_fallback(config, transformers.AutoConfig.from_pretrained(base))


def load_on_graph(base, path, **settings):
    """The model as a server loads it, on the "compiled" or the "reference" back end."""
    dtype = {"compiled": "auto", "reference": "float32"}[path]
    model = load_model(RunnerConfig(model=str(base), device="cpu", dtype=dtype, **settings))
    assert model.description.startswith(f"{path} model")
    return model


def train(base, folder, seed, *, vocab_size=None, save_embedding_layers="auto", **config):
    """Save an adapter, and return what peft makes of that folder."""

    def resized():
        model = load_reference(base)
        if vocab_size:
            model.resize_token_embeddings(vocab_size, mean_resizing=False)
        return model

    torch.manual_seed(seed)
    options = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", **config}
    model = peft.get_peft_model(resized(), peft.LoraConfig(**options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * 0.05
    model.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return peft.PeftModel.from_pretrained(resized(), folder).eval()


@dataclasses.dataclass
class Case:
    """Ids to run under an adapter, with the reference's logits from the prompt's last one on."""

    name: str
    digest: str | None
    ids: list
    logits: torch.Tensor
    prompt_length: int

    @classmethod
    @torch.no_grad()
    def of(cls, name, digest, reference, seed=0):
        # Ids that adapters train or add, in both the prompt and the output.
        marked = [7, reference.config.vocab_size - 1]
        prompt = [*random_ids(2 + seed % 5, seed, vocab_size=200), *marked]
        output = [9, *marked]
        inputs = {"input_ids": [prompt + output]}
        if reference.config.is_encoder_decoder:
            inputs = {"input_ids": [prompt], "decoder_input_ids": [[0, *output]]}
        logits = reference(**{key: torch.tensor(ids) for key, ids in inputs.items()}).logits
        return cls(name, digest, prompt + output, logits[0, -len(output) - 1 :], len(prompt))


def train_kinds(base, kinds, folder):
    """(adapter, case) for the base model, whose adapter is None, and then for each kind."""
    plain = load_reference(base)
    trained = [(None, Case.of("the base", None, plain))]
    for seed, (name, kind) in enumerate(kinds.items()):
        reference = train(base, folder / name, seed, **kind)
        adapter = read_adapter(folder / name)
        case = Case.of(name, adapter.digest, reference, seed)
        unchanged = Case.of(name, None, plain, seed).logits
        assert (case.logits[0, :200] - unchanged[0, :200]).abs().max() > 0.01, name
        trained.append((adapter, case))
    return trained


def assert_kinds_equal(models, trained, tolerance=1e-3):
    """Each adapter alone, and all in one batch. None may load transformers' network."""
    cases = [case for _, case in trained]
    for model in models:
        with mock.patch.object(
            transformers.PreTrainedModel, "__init__", side_effect=AssertionError
        ):
            for adapter, case in trained[1:]:
                assert model.load_adapter(adapter).vocab_size == case.logits.shape[1], case.name
                assert_equal_together(model, [case], tolerance)
        assert_equal_together(model, cases + cases[::-1], tolerance)  # an adapter's rows are apart
        assert_equal_together(model, cases[:1], tolerance)
        model.close()


def assert_equal_together(model, cases, tolerance=1e-3):
    attach_dirty_pool(model, len(cases))
    for step in range(len(cases[0].logits)):
        spans = []
        for index, case in enumerate(cases):
            end = case.prompt_length + step
            start = end - 1 if step else 0
            ids = case.ids[start:end]
            span = Span(index, ids, start, [index], 1, case.digest, case.prompt_length)
            spans.append(dataclasses.replace(span, window_pages=[index], state=index))
        for case, row in zip(cases, model.forward(spans), strict=True):
            expected = case.logits[step]
            gap = (row[: len(expected)] - expected).abs().max()
            assert gap <= tolerance, f"{case.name} is {gap} from peft at step {step}"
            assert row[len(expected) :].isneginf().all(), f"{case.name} has another's tokens"
    for index in range(len(cases)):
        model.release(index)
