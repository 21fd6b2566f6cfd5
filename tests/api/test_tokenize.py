import pytest

from tests.support.models import load_tokenizer

MESSAGES = [{"role": "user", "content": "東北季風"}]


@pytest.mark.parametrize("text", ["<|im_start|>Hi 뷁🦩 ", "", "over the context " * 1000], ids=len)
def test_text_goes_to_the_tokenizers_ids_and_back(fake, text):
    ids = load_tokenizer().encode(text, add_special_tokens=False)
    reply = fake.post("/tokenize", {"prompt": text, "add_special_tokens": False}).json()

    assert reply == {"count": len(ids), "max_model_len": 2048, "tokens": ids, "token_strs": None}
    assert fake.post("/detokenize", {"tokens": ids}).json() == {"prompt": text}


@pytest.mark.parametrize("opened", [True, False])
def test_messages_go_through_the_chat_template(fake, opened):
    expected = load_tokenizer().apply_chat_template(MESSAGES, add_generation_prompt=opened)
    reply = fake.post("/tokenize", {"messages": MESSAGES, "add_generation_prompt": opened})
    assert reply.json()["tokens"] == expected["input_ids"]


def test_token_strings_are_given_on_request(fake):
    reply = fake.post("/tokenize", {"prompt": "Hi there", "return_token_strs": True})
    assert reply.json()["token_strs"] == ["Hi", " there"]


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/tokenize", {}, 400, "prompt and messages"),
        ("/tokenize", {"prompt": "a", "model": "other"}, 404, "other"),
        ("/tokenize", {"prompt": "1" * 400_000}, 400, "limit of 262144"),
        ("/detokenize", {"tokens": [1, 49152]}, 400, "49152"),
        ("/detokenize", {"tokens": [-1]}, 400, "-1"),
    ],
)
def test_bad_input_is_refused_with_the_cause(fake, path, body, status, words):
    reply = fake.post(path, body)
    assert reply.status_code == status
    assert words in reply.json()["error"]["message"]
