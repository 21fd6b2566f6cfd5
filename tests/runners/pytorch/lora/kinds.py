"""Kinds of adapter, as arguments of `train`."""

from tests.support.lora import ENDS, QV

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
