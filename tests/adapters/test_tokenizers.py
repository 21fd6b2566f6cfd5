"""An adapter's own tokenizer, added tokens and chat template, through the engine and a runner."""

import peft
import pytest
import tokenizers
import torch
import transformers

from tests.support.compare import assert_greedy
from tests.support.models import load_reference, save_adapter, save_tiny_model
from tokenline.contract import Sampling
from tokenline.engine import Engine
from tokenline.errors import BadRequestError
from tokenline.events import collect
from tokenline.request import Request
from tokenline.settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

MESSAGES = [{"role": "user", "content": "Say ahoy"}]
TEMPLATE = "{% for m in messages %}<|deck|>{{ m.content }}{% endfor %}<|reply|>"


def byte_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    made = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=made, eos_token="<|end|>", chat_template=template
    )


@pytest.fixture(autouse=True)
def _read_at_once(monkeypatch):
    monkeypatch.setattr("adapters.watched.SETTLE_SECONDS", 0)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("tokenizers")
    save_tiny_model(root / "base", tokenizer=byte_tokenizer(), tie_word_embeddings=True)
    (root / "adapters").mkdir()
    return root


@pytest.fixture(scope="module")
async def engine(root):
    settings = {"backend": "pytorch", "dtype": "float32", "kv_cache_bytes": "4MiB"}
    engine = Engine(Settings(model=str(root / "base"), adapter_dir=root / "adapters", **settings))
    await engine.start()
    yield engine
    await engine.stop()


@pytest.fixture(scope="module")
def sailor(root, engine):
    """The tokenizer and peft's model of an adapter that is dropped in after the start."""
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["ahoy"])
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|deck|>", "<|reply|>"]})
    tokenizer.chat_template = TEMPLATE
    network = load_reference(root / "base")
    network.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    added = list(range(len(tokenizer) - 3, len(tokenizer)))
    options = peft.LoraConfig(
        target_modules=["v_proj"], trainable_token_indices=added, init_lora_weights=False
    )
    model = peft.get_peft_model(network, options).eval().requires_grad_(False)
    model.save_pretrained(root / "adapters" / "sailor")
    tokenizer.save_pretrained(root / "adapters" / "sailor")
    return tokenizer, model


async def complete(engine, bias=None, **fields):
    sampling = Sampling(temperature=0, logit_bias=bias or {})
    request = Request(max_tokens=6, ignore_eos=True, sampling=sampling, **fields)
    return await collect(engine.stream(request))


def chat_ids(tokenizer):
    return tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)


@torch.no_grad()
def assert_answered_by(completion, tokenizer, model):
    assert list(completion.start.prompt_ids) == chat_ids(tokenizer)
    assert_greedy(model, chat_ids(tokenizer), completion.choices[0].token_ids)


async def test_a_chat_uses_the_adapters_template_and_tokens_and_the_base_its_own(
    engine, root, sailor
):
    assert_answered_by(await complete(engine, messages=MESSAGES, adapter="sailor"), *sailor)
    base = load_reference(root / "base")
    assert_answered_by(await complete(engine, messages=MESSAGES), byte_tokenizer(), base)


async def test_an_added_token_is_written_as_its_text_and_only_under_its_adapter(engine, sailor):
    ahoy = sailor[0].convert_tokens_to_ids("ahoy")
    completion = await complete(engine, {ahoy: 100}, prompt=[ahoy], adapter="sailor")
    assert completion.choices[0].text == "ahoy" * 6
    with pytest.raises(BadRequestError, match=str(ahoy)):
        await complete(engine, prompt=[ahoy])


async def test_a_template_alone_is_picked_up_when_it_appears(engine, root):
    folder = save_adapter(root / "base", root / "adapters" / "plain")
    tokenizer, model = byte_tokenizer(), load_reference(root / "base", folder)
    assert_answered_by(await complete(engine, messages=MESSAGES, adapter="plain"), tokenizer, model)
    tokenizer.chat_template = "Q: {{ messages[0].content }} A:"
    (folder / "chat_template.jinja").write_text(tokenizer.chat_template)
    assert_answered_by(await complete(engine, messages=MESSAGES, adapter="plain"), tokenizer, model)


async def test_an_adapters_template_for_tools_is_used_when_there_are_tools(root, engine):
    folder = save_adapter(root / "base", root / "adapters" / "toolsmith")
    tokenizer = byte_tokenizer()
    with_tools = "{{ tools[0].function.description }}: {{ messages[0].content }}"
    tokenizer.chat_template = {"default": TEMPLATE, "tool_use": with_tools}
    tokenizer.save_pretrained(folder)
    tools = [{"type": "function", "function": {"name": "hail", "description": "Greets a ship"}}]
    request = Request(messages=MESSAGES, tools=tools, adapter="toolsmith", max_tokens=1)
    reply = await collect(engine.stream(request))
    expected = tokenizer.apply_chat_template(MESSAGES, tools=tools, return_dict=False)
    assert reply.start.prompt_ids == expected
