"""Models and adapters for tests, made by transformers and peft themselves."""

import functools
from pathlib import Path

import torch
import transformers
from huggingface_hub import list_repo_files

import runners  # noqa: F401 (its import keeps a reference's cosines exact, too)
from tokenline.hub import download_files

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY_SIZES = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    # Large weights keep the best logits apart, so greedy ids mean something.
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


@functools.cache
def hub_folder(name=SMOL):
    wanted = (".json", ".txt", ".model", "model.safetensors")
    files = [file for file in list_repo_files(name) if file.endswith(wanted) and "/" not in file]
    return download_files(name, files)


@functools.cache
def load_tokenizer(name=SMOL):
    return transformers.AutoTokenizer.from_pretrained(hub_folder(name))


def load_reference(folder, adapter=None):
    """The float32 transformers model, or peft's with `adapter` on it."""
    config = transformers.AutoConfig.from_pretrained(folder)
    loader = transformers.AutoModelForCausalLM
    if config.is_encoder_decoder:
        loader = transformers.AutoModelForSeq2SeqLM
    model = loader.from_pretrained(folder, dtype=torch.float32)
    if adapter:
        import peft  # takes seconds, and the quick tests never get here

        model = peft.PeftModel.from_pretrained(model, adapter)
    return model.eval().requires_grad_(False)


def save_tiny_model(folder, family="llama", *, tokenizer=None, dtype=torch.float32, **config):
    """A random causal model. Given a tokenizer, it can be served; without, only run on ids."""
    sizes = {**TINY_SIZES, **config}
    if tokenizer is not None:
        sizes.update(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
        tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    made = transformers.AutoConfig.for_model(family, **sizes)
    transformers.AutoModelForCausalLM.from_config(made).to(dtype).save_pretrained(folder)
    return Path(folder)


def save_adapter(model_folder, folder, *, seed=0, spread=0.05, **config):
    """A LoRA adapter with every trained tensor moved, as a fresh one changes nothing."""
    import peft

    torch.manual_seed(seed)
    options = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear", **config}
    model = peft.get_peft_model(load_reference(model_folder), peft.LoraConfig(**options))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) * spread)
    model.save_pretrained(folder)
    return Path(folder)
