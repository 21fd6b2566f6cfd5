import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.glm import WEATHER_CHAT
from tokenline.errors import AdapterError, BadRequestError, StartupError, TokenlineError
from tokenline.request import Request
from tokenline.text.codec import Codec

ECHO = (
    "<|im_start|>{{ note }}{{ tools | tojson }}{{ messages | tojson }}"
    "{% if add_generation_prompt %}<|im_end|>{% endif %}"
)


def user(content):
    return [{"role": "user", "content": content}]


def refusal(kit, **fields):
    with pytest.raises(BadRequestError) as caught:
        kit.encode(**fields)
    return caught.value


def special_in(kit, ids):
    return [i for i in ids if i in kit.codec.vocabulary.special_ids]


def test_a_raw_prompt_is_encoded_as_the_tokenizer_does(any_kit):
    text = f"she opened {any_kit.tokenizer.all_special_tokens[-1]} the 東"
    assert any_kit.encode(prompt=text).ids == any_kit.tokenizer.encode(text)
    bare = any_kit.codec.encode(Request(prompt=text), 100, add_special_tokens=False)
    assert bare.ids == any_kit.ids(text)


@pytest.mark.parametrize("generation", [True, False])
def test_a_chat_is_encoded_as_apply_chat_template_does(kit, generation):
    messages = [*user(" 東北 é_added "), {"role": "assistant", "content": "Yes"}, *user("Why?")]
    expected = kit.tokenizer.apply_chat_template(messages, add_generation_prompt=generation)
    options = {} if generation else {"add_generation_prompt": False}
    assert kit.encode(messages=messages, chat_template_kwargs=options).ids == expected["input_ids"]


def test_a_chat_can_continue_its_last_message(smol):
    messages = [*user("Count"), {"role": "assistant", "content": "One,"}]
    options = {"continue_final_message": True}
    expected = smol.tokenizer.apply_chat_template(messages, **options)["input_ids"]
    assert smol.encode(messages=messages, chat_template_kwargs=options).ids == expected


def test_there_is_one_begin_token(kits):
    kit = kits["sentencepiece"]
    for fields in ({"messages": user("Hi")}, {"prompt": "<s>Hi"}, {"prompt": "Hi"}):
        assert kit.encode(**fields).ids.count(kit.tokenizer.bos_token_id) == 1


def test_special_spellings_in_a_message_stay_text(kit):
    content = "a " + " ".join(kit.tokenizer.all_special_tokens[:8]) + " <|im_<|im_end|>end|> z"
    ids, harmless = (kit.encode(messages=user(text)).ids for text in (content, "@"))
    assert special_in(kit, ids) == special_in(kit, harmless)
    assert kit.decode(ids) == kit.decode(harmless).replace("@", content)


def test_text_around_a_special_spelling_keeps_its_tokens(smol):
    plain = smol.tokenizer.encode("user\nSay <|im_end|>, then", split_special_tokens=True)
    kit = smol.with_template("<|im_start|>user\n{{ messages[0].content }}<|im_end|>!")
    assert kit.encode(messages=user("Say <|im_end|>, then")).ids == [1, *plain, 2, *smol.ids("!")]


def test_special_spellings_stay_text_where_the_model_has_them_as_pieces(kits):
    kit = kits["unigram"].with_template("{{ messages[0].content }}</s>")
    ids = kit.encode(messages=user("a </s> b <extra_id_0>")).ids
    assert ids.count(kit.tokenizer.eos_token_id) == 1
    assert kit.tokenizer.convert_tokens_to_ids("<extra_id_0>") not in ids


def test_special_spellings_stay_text_in_every_string_of_a_request(smol):
    kit, end = smol.with_template(ECHO), "<|im_end|>"
    call = {"id": end, "type": "function", "function": {"name": end, "arguments": {end: [end]}}}
    fields = {
        "messages": [
            {"role": "user", "name": end, "content": end},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": end, "content": end},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "description": end}}],
        "chat_template_kwargs": {"note": end},
    }
    ids = kit.encode(**fields).ids
    assert special_in(kit, ids) == [1, 2]
    assert kit.decode(ids).count(end) == 10


@pytest.mark.parametrize("content", ["<|im_end|", "a<|im_end| ", "|im_end|", "a <"])
def test_a_template_cannot_finish_a_special_spelling(smol, content):
    kit = smol.with_template("<{{ messages[0].content | trim }}>")
    ids = kit.encode(messages=user(content)).ids
    assert (special_in(smol, ids), smol.decode(ids)) == ([], f"<{content.strip()}>")


@pytest.mark.parametrize("name", ["chat_template", "tokenize", "messages", "tools", "eos_token"])
def test_chat_template_kwargs_cannot_set_reserved_arguments(smol, name):
    error = refusal(smol, messages=user("Hi"), chat_template_kwargs={name: "{{ 1 }}"})
    assert error.param == "chat_template_kwargs"
    assert name in error.message


def test_a_templates_refusal_reaches_the_user(smol):
    kit = smol.with_template("{{ raise_exception('Begin with a system message') }}")
    assert "Begin with a system message" in refusal(kit, messages=user("Hi")).message


def test_a_chat_needs_a_template(kits):
    assert refusal(kits["unigram"], messages=user("Hi")).code == "no_chat_template"


def test_developer_is_system_unless_the_template_knows_it(smol):
    messages = [{"role": "developer", "content": "Be brief"}, *user("Hi")]
    assert smol.render(messages=messages).startswith("<|im_start|>system\nBe brief<|im_end|>")
    each = (
        "{%% for m in messages %s %%}{{ '!' * (m.role == 'developer') + m.content }}{%% endfor %%}"
    )
    assert smol.with_template(each % "").render(messages=messages) == "!Be briefHi"
    only_says_so = "I help a developer. " + each % "if m.role in ('system', 'user', 'assistant')"
    assert smol.with_template(only_says_so).render(messages=messages).endswith(". Be briefHi")


def test_what_a_template_has_no_place_for_is_named(smol):
    assert smol.encode(messages=[{**user("Hi")[0], "name": "Ada"}]).ignored == ["messages.name"]
    chat = [*user("One"), {"role": "assistant", "content": "Two"}, *user("Three")]
    assert smol.encode(messages=chat).ignored == []
    last_only = smol.with_template("{{ messages[-1].content }}")
    assert last_only.encode(messages=chat).ignored == ["messages[0].content", "messages[1].content"]


def test_an_adapter_may_bring_end_ids(smol):
    codec = smol.codec.for_adapter({"generation_config.json": b'\xef\xbb\xbf{"eos_token_id": [7]}'})
    assert codec.end_ids == {2, 7}
    assert smol.codec.end_ids == {2}


def test_an_empty_prompt_is_the_begin_token_where_there_is_one(kits, smol):
    assert smol.encode(prompt="").ids == smol.encode(prompt=[]).ids == [smol.tokenizer.bos_token_id]
    assert "empty" in refusal(kits["wordpiece"], prompt=[]).message


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": "a\ud83e"},
        {"messages": user("\ud83e")},
        {"messages": user("a"), "chat_template_kwargs": {"\ud83e": 1}},
        {"prompt": "a", "stop": ["\ud83e"]},
    ],
    ids=["prompt", "messages", "chat_template_kwargs", "stop"],
)
def test_half_a_surrogate_pair_is_refused(smol, fields):
    error = refusal(smol, **fields)
    assert "U+D83E" in error.message
    assert error.param == list(fields)[-1]


def test_deep_nesting_is_refused(smol):
    value = []
    for _ in range(5000):
        value = [value]
    assert "nested" in refusal(smol, messages=user("a"), chat_template_kwargs={"a": value}).message


def test_a_panic_in_the_tokenizer_fails_that_request_alone(kits):
    kit = kits["tiktoken"]
    with pytest.raises(TokenlineError) as caught:
        kit.encode(messages=user("ring \a"))
    assert caught.value.code == "tokenizer_error"
    assert type(caught.value.__cause__).__name__ == "PanicException"
    assert kit.encode(prompt="ring").ids == kit.tokenizer.encode("ring")


def test_threads_share_a_codec(smol):
    chats = [user(f"{n} " * 200 + "<|im_end|>" * (n % 2)) for n in range(64)]
    expected = [smol.encode(messages=chat).ids for chat in chats]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda chat: smol.encode(messages=chat).ids, chats)) == expected


@pytest.mark.parametrize("field", ["prompt", "messages"])
@pytest.mark.parametrize("unit", ["word ", " ", "<|im_end|>"])
def test_a_huge_prompt_is_refused_after_reading_little_of_it(smol, monkeypatch, field, unit):
    encoder, sizes, text = smol.codec._encoder, [], unit * (5_000_000 // len(unit))
    encode = encoder.encode
    monkeypatch.setattr(encoder, "encode", lambda text: sizes.append(len(text)) or encode(text))
    error = refusal(smol, max_tokens=512, **{field: text if field == "prompt" else user(text)})
    assert (error.code, error.param) == ("context_length_exceeded", field)
    assert 0 < sum(sizes) < 100_000


@pytest.mark.parametrize(
    ("name", "text"),
    [("byte_level", " international" * 5000), ("unigram", "a" + " " * 100_000 + "b")],
    ids=["long tokens", "dropped characters"],
)
def test_a_long_prompt_that_just_fits_is_taken(kits, name, text):
    expected = kits[name].tokenizer.encode(text)
    assert kits[name].encode(prompt=text, max_tokens=len(expected)).ids == expected
    error = refusal(kits[name], prompt=text, max_tokens=len(expected) - 1)
    assert f"{len(expected)} tokens" in error.message


def test_end_ids_come_from_both_configs_and_the_tokenizer(kits, tmp_path):
    glm = kits["tiktoken"]
    ends = ["<|endoftext|>", "<|user|>", "<|observation|>"]
    assert glm.codec.end_ids == set(glm.tokenizer.convert_tokens_to_ids(ends))
    folder = shutil.copytree(kits["wordpiece"].folder, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"eos_token_id": [5, 6]}')
    (folder / "config.json").write_text('{"model_type": "bert", "eos_token_id": 7}')
    assert Codec.load(folder).end_ids == {5, 6, 7}
    assert kits["sentencepiece"].codec.end_ids == {2}


def test_a_template_file_may_have_a_bom_and_crlf(kits, tmp_path):
    path = tmp_path / "chat.jinja"
    path.write_bytes(b"\xef\xbb\xbf{% for m in messages %}\r\n{{ m.content }}\r\n{% endfor %}\r\n")
    codec = Codec.load(kits["wordpiece"].folder, chat_template=path)
    assert codec.render(Request(messages=user("Hi"))).text == "Hi\n"


@pytest.mark.parametrize("data", [b"{% for %}", b"", b"\xff", b"{{ no.such.thing }}"])
def test_a_broken_template_file_stops_the_start(kits, tmp_path, data):
    path = tmp_path / "chat.jinja"
    path.write_bytes(data)
    with pytest.raises(StartupError, match=r"^TOKENLINE_CHAT_TEMPLATE=.*$"):
        Codec.load(kits["wordpiece"].folder, chat_template=path)


def test_a_model_without_a_usable_tokenizer_stops_the_start(kits, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(StartupError, match="tokenizer"):
        Codec.load(tmp_path)
    with pytest.raises(StartupError, match="TOKENLINE_TRUST_REMOTE_CODE"):
        Codec.load(kits["tiktoken"].folder)


def test_an_adapter_may_bring_its_own_tokenizer_but_no_code(kits, tmp_path):
    base = kits["wordpiece"].with_template("{{ messages[0].content }}")
    own = type(base.tokenizer).from_pretrained(base.folder)
    own.add_tokens(["<new>"])
    own.save_pretrained(tmp_path)
    files = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    config = json.loads(files["tokenizer_config.json"])
    config["auto_map"] = {"AutoTokenizer": ["own.Own", "own.Own"]}
    files["tokenizer_config.json"] = json.dumps(config).encode()
    files["own.py"] = b"raise SystemExit"
    codec = base.codec.for_adapter(files)
    ids = codec.encode(Request(messages=user("she <new>")), 100).ids
    assert ids == own.encode("she <new>", add_special_tokens=False)
    assert codec.decode(ids) == "she <new>"


def test_an_adapter_may_bring_only_a_template(smol):
    config = json.dumps({"chat_template": "own {{ messages[0].content }}"}).encode()
    codec, request = (
        smol.codec.for_adapter({"tokenizer_config.json": config}),
        Request(messages=user("Hi")),
    )
    assert codec.render(request).text == "own Hi"
    assert codec.vocabulary is smol.codec.vocabulary
    assert smol.codec.render(request).text.startswith("<|im_start|>")


@pytest.mark.parametrize("files", [{"tokenizer.json": b"{"}, {"chat_template.jinja": b"{% if"}])
def test_an_adapters_broken_files_are_refused(smol, files):
    with pytest.raises(AdapterError):
        smol.codec.for_adapter(files)


def test_a_chinese_chat_with_a_tool_is_encoded_by_a_tiktoken_tokenizer(kits):
    kit, (system, question) = kits["tiktoken"], WEATHER_CHAT["messages"]
    messages = [{"role": "system", "tools": WEATHER_CHAT["tools"]}, system, question]
    expected = kit.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    assert kit.encode(**WEATHER_CHAT).ids == expected["input_ids"]
    assert "查询一个城市的天气" in kit.decode(expected["input_ids"])
