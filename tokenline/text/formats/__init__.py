"""The formats in which models write tool calls and reasoning, one module for each family.

To add a family, subclass `CallFormat` in a module of its own and list it in `FORMATS`.
"""

from tokenline.text.formats.base import CallFormat
from tokenline.text.formats.deepseek import DeepSeek
from tokenline.text.formats.dsml import Dsml
from tokenline.text.formats.gemma import Gemma
from tokenline.text.formats.glm import Glm, Glm4
from tokenline.text.formats.harmony import Harmony
from tokenline.text.formats.hermes import Hermes
from tokenline.text.formats.kimi import Kimi
from tokenline.text.formats.llama import BareJson
from tokenline.text.formats.mistral import Mistral, MistralList
from tokenline.text.formats.pythonic import Pythonic
from tokenline.text.formats.qwen_xml import QwenXml

HERMES = Hermes()
HARMONY = Harmony()
LFM2 = Pythonic("<|tool_call_start|>", "<|tool_call_end|>", in_list=True)
DEEPSEEK_V3 = DeepSeek(is_fenced=True)
PLAIN_JSON = BareJson("arguments")  # for a model whose format is unknown

# Among formats that share an opener, the one with no `follows` must come last.
FORMATS: tuple[CallFormat, ...] = (
    HERMES,
    QwenXml(),
    Glm(),
    MistralList(),
    Mistral(),
    HARMONY,
    Gemma(),
    LFM2,
    Pythonic("<function_calls>", "</function_calls>", in_list=False),
    Kimi(),
    DEEPSEEK_V3,
    DeepSeek(is_fenced=False),
    Dsml("｜DSML｜", "function_calls"),
    Dsml("｜DSML｜", "tool_calls"),
    Dsml("｜DSML｜ ", "calls"),
    BareJson("parameters"),
    Glm4(),
)

# The tag that opens reasoning, and the one that closes it.
THINK_TAGS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}

_CALL_TAGS = [tag for call_format in FORMATS for tag in (*call_format.openers, *call_format.tags)]
_MARKUP = "\0".join([*THINK_TAGS, *THINK_TAGS.values(), *_CALL_TAGS])  # to search for substrings


def is_markup(spelling: str) -> bool:
    """Return whether an added token is a tag of some format, or a part of one."""
    return len(spelling) > 3 and spelling[0] in "<[｜" and spelling in _MARKUP


def format_of(rendered_call: str) -> CallFormat | None:
    """Recognise a template's format from its rendering of a sample call."""
    text = "".join(rendered_call.split())
    for call_format in FORMATS:
        if "".join(call_format.signature.split()) in text:
            return call_format
    return None
