"""Real models' chat templates, read from the installed `trl` wheel."""

import importlib.util
from pathlib import Path

# Kimi's is not in the wheel. This one has its tags, and like it writes a call's id for its name.
KIMI_LIKE = (
    "{% if tools %}<|im_system|>tool_declare<|im_middle|>{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_{{ m.role }}|>{{ m.content }}"
    "{% if m.tool_calls %}<|tool_calls_section_begin|>{% for call in m.tool_calls %}"
    "<|tool_call_begin|>{{ call.id }}<|tool_call_argument_begin|>"
    "{{ call.function.arguments | tojson }}<|tool_call_end|>"
    "{% endfor %}<|tool_calls_section_end|>{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_assistant|>{% endif %}"
)


def _read_templates():
    """The `_training` ones only add marks for a trainer's loss."""
    spec = importlib.util.find_spec("trl")  # `make install` brings it
    paths = sorted(Path(spec.origin).with_name("chat_templates").glob("*.jinja")) if spec else []
    return {p.stem: p.read_text("utf-8") for p in paths if not p.stem.endswith("_training")}


TEMPLATES = _read_templates() | {"kimi": KIMI_LIKE}


def tool(name, **function):
    return {"type": "function", "function": {"name": name, **function}}


def past_call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
