"""A tiny random model whose tokenizer and chat template work as GLM-4's do."""

import base64
import json
import shutil
from pathlib import Path

from tests.support.models import save_tiny_model

SPECIAL = [
    "<|endoftext|>",
    "[gMASK]",
    "<sop>",
    "<|system|>",
    "<|user|>",
    "<|assistant|>",
    "<|observation|>",
]
# Tools ride on a message; a call is a message whose `metadata` is the tool's name.
TEMPLATE = (
    "[gMASK]<sop>{% for m in messages %}"
    "{% if m.tools is defined %}<|system|>\n可用工具："
    "{% for tool in m.tools %}{{ tool.function | tojson }}{% endfor %}{% endif %}"
    "{% if m.content and m.role in ('system', 'user', 'assistant', 'observation') %}"
    "<|{{ m.role }}|>{{ m.metadata }}{{ '\\n' + m.content }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
WORDS = ["天气", "北京", "你是", "助手", "東北", "季風", " the", " weather", "name", "get", "ing"]

WEATHER_CHAT = {
    "messages": [
        {"role": "system", "content": "你是一个乐于助人的助手，请用中文回答。"},
        {"role": "user", "content": "北京今天的天气怎么样？"},
    ],
    "tools": [
        {
            "type": "function",
            "function": {
                "name": "get_weather",
                "description": "查询一个城市的天气",
                "parameters": {
                    "type": "object",
                    "properties": {"city": {"type": "string", "enum": ["北京", "台北"]}},
                    "required": ["city"],
                },
            },
        }
    ],
}


def save_glm_like_model(folder, *, missing_byte=None):
    """It needs `trust_remote_code`. Text that holds `missing_byte` makes tiktoken panic."""
    folder = Path(folder)
    tokens = [bytes([byte]) for byte in range(256) if byte != missing_byte]
    tokens += (word[:end] for word in map(str.encode, WORDS) for end in range(2, len(word) + 1))
    tokens = list(dict.fromkeys(tokens))
    ids = {name: len(tokens) + place for place, name in enumerate(SPECIAL)}
    end_ids = [ids["<|endoftext|>"], ids["<|user|>"], ids["<|observation|>"]]
    # The model has 512 ids, so the last of them have no token.
    save_tiny_model(folder, eos_token_id=end_ids, bos_token_id=None, max_position_embeddings=2048)

    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens)]
    (folder / "tokenizer.model").write_text("".join(lines))
    shutil.copy(Path(__file__).with_name("tokenization_glm_like.py"), folder)
    config = {
        "auto_map": {"AutoTokenizer": ["tokenization_glm_like.GlmLikeTokenizer", None]},
        "tokenizer_class": "GlmLikeTokenizer",
        "added_tokens_decoder": {i: {"content": name, "special": True} for name, i in ids.items()},
        "additional_special_tokens": SPECIAL,
        "eos_token": "<|endoftext|>",
        "chat_template": TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
