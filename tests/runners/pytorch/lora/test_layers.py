"""Adapters that peft saved give peft's logits on the general models, alone and side by side."""

import dataclasses

import peft
import pytest
import torch
import transformers

from adapters.blend import blend
from adapters.folder import read_adapter, read_folder
from runners.pytorch.batch import Span
from runners.pytorch.general.choose import load_general
from runners.pytorch.lora import LoraLayers
from tests.support.models import TINY_SIZES, load_reference, save_adapter, save_tiny_model
from tests.support.stepping import attach_dirty_pool, random_ids
from tokenline.contract import RunnerConfig
from tokenline.errors import AdapterError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

QV = ["q_proj", "v_proj"]
ENDS = ["embed_tokens", "lm_head"]
NEW_TOKENS = {"vocab_size": 515, "trainable_token_indices": [514, 7, 512, 513]}
LLAMA_KINDS = {
    "all-linear": {},
    "rank 1": {"r": 1, "lora_alpha": 3, "target_modules": QV},
    "rank over the width": {"r": 160, "target_modules": QV},
    "pattern": {"target_modules": r".*\.1\..*_proj", "exclude_modules": ["up_proj"]},
    "one layer": {"target_modules": QV, "layers_to_transform": 0},
    "named layers": {"target_modules": QV, "layers_to_transform": [1], "layers_pattern": "layers"},
    "rank and alpha patterns": {
        "rank_pattern": {"q_proj": 3, r"layers\.1\.mlp\..*": 12},
        "alpha_pattern": {"v_proj": 5, "^model.layers.0.mlp.up_proj": 40},
    },
    "rsLoRA": {"use_rslora": True, "rank_pattern": {"k_proj": 2}},
    "DoRA": {"use_dora": True, "lora_dropout": 0.5},
    "DoRA with biases": {"use_dora": True, "bias": "all"},
    "DoRA on the ends": {"use_dora": True, "target_modules": ENDS},
    "all biases": {"bias": "all", "target_modules": QV},
    "biases of targets": {"bias": "lora_only", "target_modules": QV},
    "lora_bias": {"lora_bias": True, "bias": "all"},
    "embedding": {"target_modules": ["embed_tokens"]},
    "head": {"target_modules": ["lm_head", "q_proj"]},
    "both ends": {"target_modules": ENDS},
    "both ends, kept tied": {"target_modules": ENDS, "ensure_weight_tying": True},
    "saved embedding": {"modules_to_save": ["embed_tokens"]},
    "saved head": {"modules_to_save": ["lm_head"]},
    "saved ends, kept tied": {"modules_to_save": ENDS, "ensure_weight_tying": True},
    "saved norms and MLPs": {"modules_to_save": ["norm", "input_layernorm", "mlp"]},
    "trainable tokens": {"trainable_token_indices": [9, 7, 300]},
    "tokens by module": {"trainable_token_indices": {"embed_tokens": [7], "lm_head": [8, 9]}},
    "added tokens": {"vocab_size": 520},
    "added and saved": {"vocab_size": 517, "modules_to_save": ENDS},
    "added under LoRA": {"vocab_size": 514, "target_modules": [*ENDS, *QV]},
    "added and trainable": NEW_TOKENS,
    "fewer tokens": {"vocab_size": 500, "modules_to_save": ENDS},
    "gaussian": {"init_lora_weights": "gaussian", "target_modules": QV},
    "orthogonal": {"init_lora_weights": "orthogonal", "target_modules": QV},
    "MiCA": {"init_lora_weights": "mica", "target_modules": QV},
    "NoRA": {"init_lora_weights": "nora", "target_modules": QV},
    "VeLoRA": {"velora_config": {"num_groups": 4}, "target_modules": QV},
    "MonteCLoRA": {"monteclora_config": {}, "target_modules": QV},
}
TIED_KINDS = {
    **LLAMA_KINDS,
    "added rows alone": {**NEW_TOKENS, "save_embedding_layers": False},
}
FEW_KINDS = {
    name: LLAMA_KINDS[name]
    for name in ["DoRA with biases", "DoRA on the ends", "saved norms and MLPs", "trainable tokens"]
} | {"added and saved": LLAMA_KINDS["added and saved"]}
UNTIED_KINDS = {
    name: kind
    for name, kind in LLAMA_KINDS.items()
    if any(word in name for word in ["end", "embedding", "head", "token", "added"])
}
GPT2_KINDS = {
    "Conv1D": {},
    "DoRA with biases": {"use_dora": True, "bias": "all"},
    "saved": {"target_modules": ["c_attn"], "modules_to_save": ["c_proj", "ln_f", "wpe"]},
    "embeddings": {"target_modules": ["wte", "wpe", "lm_head"]},
}
GEMMA_KINDS = {
    **FEW_KINDS,
    "embedding": LLAMA_KINDS["embedding"],
    "norms over heads": {"modules_to_save": ["q_norm", "k_norm"]},
}
OPT_KINDS = {"biases": {"bias": "all"}, "positions": {"modules_to_save": ["embed_positions"]}}
BLOOM_KINDS = {"DoRA with biases": {"use_dora": True, "bias": "all"}, "added": NEW_TOKENS}
T5_KINDS = {
    "all-linear": {},
    "DoRA": {"use_dora": True, "target_modules": ["q", "k", "lm_head"]},
    "saved": {"modules_to_save": ["lm_head", "final_layer_norm"]},
    "embeddings": {"target_modules": ["embed_tokens", "relative_attention_bias"]},
    "tokens": {"trainable_token_indices": [7, 9]},
    "added": {"vocab_size": 520},
}
BIASED = {"attention_bias": True}
TIED = {**BIASED, "tie_word_embeddings": True}
OFFLOADED = {
    "model.embed_tokens": "disk",
    "model.layers.0": "cpu",
    "model.layers.1": "disk",
    "model.norm": "disk",
    "model.rotary_emb": "cpu",
    "lm_head": "disk",
}
GEMMA = {"final_logit_softcapping": 30.0}
# name: (the path that it must take, family, model config, runner settings, kinds)
SETUPS = {
    "tied": ("packed", "llama", TIED, {}, TIED_KINDS),
    "untied": ("packed", "llama", BIASED, {}, UNTIED_KINDS),
    "16-bit": ("packed", "llama", TIED, {"dtype": "auto"}, FEW_KINDS),
    "offloaded": ("unpacked", "llama", TIED, {"device_map": OFFLOADED}, FEW_KINDS),
    "gpt2": ("packed", "gpt2", {}, {}, GPT2_KINDS),
    "gpt2 16-bit": ("packed", "gpt2", {}, {"dtype": "auto"}, GPT2_KINDS),
    "gemma": ("packed", "gemma3_text", GEMMA, {}, GEMMA_KINDS),
    "opt": ("packed", "opt", {"ffn_dim": 64, "word_embed_proj_dim": 128}, {}, OPT_KINDS),
    "bloom": ("unpacked", "bloom", {}, {}, BLOOM_KINDS),
    "t5": ("unpacked", "t5", {}, {}, T5_KINDS),
}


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
    return load_general(config, transformers.AutoConfig.from_pretrained(base))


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
        prompt = [*random_ids(2 + seed % 5, seed, vocab_size=500), *marked]
        output = [9, *marked]
        inputs = {"input_ids": [prompt + output]}
        if reference.config.is_encoder_decoder:
            inputs = {"input_ids": [prompt], "decoder_input_ids": [[0, *output]]}
        logits = reference(**{key: torch.tensor(ids) for key, ids in inputs.items()}).logits
        return cls(name, digest, prompt + output, logits[0, -len(output) - 1 :], len(prompt))


def assert_equal_together(model, cases):
    attach_dirty_pool(model, len(cases))
    for step in range(len(cases[0].logits)):
        spans = []
        for index, case in enumerate(cases):
            end = case.prompt_length + step
            start = end - 1 if step else 0
            ids = case.ids[start:end]
            spans.append(Span(index, ids, start, [index], 1, case.digest, case.prompt_length))
        for case, row in zip(cases, model.forward(spans), strict=True):
            expected = case.logits[step]
            gap = (row[: len(expected)] - expected).abs().max()
            assert gap <= 1e-3, f"{case.name} is {gap} from peft at step {step}"
            assert row[len(expected) :].isneginf().all(), f"{case.name} has another's tokens"
    for index in range(len(cases)):
        model.release(index)


@pytest.mark.parametrize("setup", SETUPS)
def test_each_kind_gives_pefts_logits_alone_and_beside_the_others(setup, tmp_path):
    path, family, config, settings, kinds = SETUPS[setup]
    base = save_base(tmp_path / "base", family, **config)
    model, plain = load_served(base, **settings), load_reference(base)
    assert model.description.startswith(path)
    cases = [Case.of("the base", None, plain)]
    for seed, (name, kind) in enumerate(kinds.items()):
        reference = train(base, tmp_path / name, seed, **kind)
        adapter = read_adapter(tmp_path / name)
        assert model.load_adapter(adapter).vocab_size == reference.config.vocab_size, name
        cases.append(Case.of(name, adapter.digest, reference, seed))
        unchanged = Case.of(name, None, plain, seed).logits
        assert (cases[-1].logits[:, :500] - unchanged[:, :500]).abs().max() > 0.01, name
        assert_equal_together(model, cases[-1:])
    assert_equal_together(model, cases)
    assert_equal_together(model, cases + cases[::-1])  # an adapter's rows are now apart
    assert_equal_together(model, cases[:1])


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("base"), "llama", **BIASED)


@pytest.mark.parametrize("weights", [[0.7, 0.3], [1.5, -0.5, 0.0, 2.0], [0.4]])
def test_a_blend_gives_the_logits_of_pefts_cat_combination(base, tmp_path, weights):
    kinds = [
        {"target_modules": QV},
        {"r": 3, "use_rslora": True, "target_modules": ["q_proj", "down_proj"]},
        {"target_modules": ["o_proj"], "alpha_pattern": {"0.self_attn.o_proj": 2}},
        {"r": 16, "rank_pattern": {"v_proj": 2}, "target_modules": QV},
    ]
    names = [f"part{seed}" for seed in range(len(weights))]
    for seed, name in enumerate(names):
        save_adapter(base, tmp_path / name, seed=seed, **kinds[seed])
    reference, model = load_reference(base, tmp_path / names[0]), load_served(base)
    parts = {name: read_folder(tmp_path / name) for name in names}
    blended = blend(parts, dict(zip(names, weights, strict=True))).adapter
    cases = [Case.of("a part", parts[names[0]].adapter.digest, reference)]
    cases.append(Case.of("the base", None, load_reference(base)))
    for name in names:
        reference.load_adapter(tmp_path / name, name)
    reference.add_weighted_adapter(names, weights, "blend", combination_type="cat")
    reference.set_adapter("blend")
    cases.append(Case.of("the blend", blended.digest, reference))
    model.load_adapter(blended)
    model.load_adapter(parts[names[0]].adapter)
    assert_equal_together(model, cases)


def test_a_16_bit_model_stays_near_peft(base, tmp_path):
    kind = {"use_dora": True, "bias": "all", "modules_to_save": ["norm", "lm_head"]}
    reference = train(base, tmp_path, 0, trainable_token_indices=[7], **kind)
    network = load_reference(base).half()
    layers, adapter = LoraLayers(network), read_adapter(tmp_path)
    layers.load(adapter)
    ids = torch.tensor([[5, 7, 9]])
    with torch.no_grad(), layers.applied([(adapter.digest, 3)], [(adapter.digest, 3)]):
        torch.testing.assert_close(
            network(ids).logits.float(), reference(ids).logits, atol=0.1, rtol=0
        )


def test_only_modules_that_a_steps_adapters_change_are_wrapped(base, tmp_path):
    network = load_reference(base)
    layers = LoraLayers(network)
    adapter = read_adapter(save_adapter(base, tmp_path, target_modules=["q_proj"]))
    layers.load(adapter)

    def wrapped():
        return {name for name, module in network.named_modules() if "forward" in vars(module)}

    with layers.applied([(None, 1)], [(None, 1)]):
        assert not wrapped()
    with pytest.raises(ZeroDivisionError), layers.applied([(adapter.digest, 1)], []):
        assert wrapped() == adapter.loras.keys()
        raise ZeroDivisionError
    assert not wrapped()


def test_saved_embeddings_that_equal_the_base_models_take_no_room(base, tmp_path):
    adapter = read_adapter(save_adapter(base, tmp_path, target_modules=["lm_head"]))
    assert adapter.parameters
    assert LoraLayers(load_reference(base)).load(adapter).size_bytes == 4 * 8 * (128 + 512)


@pytest.mark.parametrize(
    ("config", "kind", "cause"),
    [
        ({"num_hidden_layers": 3}, {}, r"layers\.2\..* match no linear"),
        (
            {"num_hidden_layers": 1},
            {"target_modules": QV},
            r"targets model\.layers\.1\..* no tensors",
        ),
        ({"intermediate_size": 64}, {}, r"another base model: .*\(128, 64\).*\(128, 192\)"),
        ({"hidden_size": 64}, {"modules_to_save": ["norm"]}, r"another base model: .*norm"),
        ({"hidden_size": 64}, {"trainable_token_indices": [1]}, "another base model: its token"),
        ({"mlp_bias": True}, {"bias": "all"}, r"mlp\..*bias' matches no parameter"),
        (
            {},
            {"vocab_size": 520, "modules_to_save": ENDS[:1], "save_embedding_layers": False},
            "vocabulary to 520 tokens, but has no such weights for lm_head",
        ),
        (
            {},
            {"vocab_size": 520, "trainable_token_indices": [515], "save_embedding_layers": False},
            "trains token 515, but model.embed_tokens has only 512 rows",
        ),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(base, tmp_path, config, kind, cause):
    train(save_tiny_model(tmp_path / "other", **config), tmp_path / "adapter", 0, **kind)
    with pytest.raises(AdapterError, match=cause):
        LoraLayers(load_reference(base)).load(read_adapter(tmp_path / "adapter"))


def test_replacing_the_weights_of_a_router_is_refused(tmp_path):
    base = save_tiny_model(tmp_path / "base", "mixtral", num_local_experts=2)
    save_adapter(base, tmp_path / "adapter", target_modules=QV, modules_to_save=["gate"])
    with pytest.raises(AdapterError, match=r"replaces weights of model\.layers\.0\.mlp\.gate"):
        LoraLayers(load_reference(base)).load(read_adapter(tmp_path / "adapter"))


@pytest.mark.parametrize(
    ("family", "config", "cause"),
    [
        (
            "gemma4_text",
            {"vocab_size_per_layer_input": 512, "hidden_size_per_layer_input": 16},
            "no such weights for model.embed_tokens_per_layer",
        ),
        (
            "bart",
            {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8},
            "which this model fixes",
        ),
    ],
)
def test_added_tokens_are_refused_where_more_than_the_ends_depend_on_the_vocabulary(
    tmp_path, family, config, cause
):
    made = transformers.AutoConfig.for_model(family, **TINY_SIZES, **config)
    loader = "AutoModelForSeq2SeqLM" if made.is_encoder_decoder else "AutoModelForCausalLM"
    getattr(transformers, loader).from_config(made).save_pretrained(tmp_path / "base")
    train(tmp_path / "base", tmp_path / "adapter", 0, vocab_size=516, target_modules=["q_proj"])
    layers = LoraLayers(load_reference(tmp_path / "base"))
    with pytest.raises(AdapterError, match=cause):
        layers.load(read_adapter(tmp_path / "adapter"))
