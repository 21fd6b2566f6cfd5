"""What the text is: ids to deltas, on real tokenizers."""

import math
import random

import pytest

from tokenline.contract import Logprobs, Step

BAD = "\ufffd"


def byte_ids(kit, data):
    return [kit.codec.vocabulary.pieces.index(bytes([byte])) for byte in data]


def random_cuts(rng, ids):
    return sorted(rng.sample(range(1, len(ids)), rng.randrange(len(ids))))


def test_only_an_unknown_decoder_takes_the_windowed_path(any_kit, kits):
    assert any_kit.codec.vocabulary.exact == (any_kit is not kits["wordpiece"])


@pytest.mark.parametrize("text", ["東北季風帶來的降雨使得台灣的氣候溼潤。", "뷁🦩", "a  b .\n\t'c"])
def test_characters_that_span_tokens_arrive_whole(kit, text):
    ids = kit.ids("Q:" + text)
    cut = len(kit.ids("Q"))
    assert kit.text(ids[cut:], prompt=ids[:cut]) == ":" + text


def test_random_ids_at_random_cuts_continue_the_tokenizers_decode(any_kit, kits):
    kit, rng, compared = any_kit, random.Random(0), 0
    size = len(kit.tokenizer)
    usable = [i for i in range(size) if i not in kit.codec.end_ids]
    rare = [i for i in usable if i < 300 or i > size - 10]  # special, byte and added tokens
    for _ in range(300):
        ids = [rng.choice(rare if rng.random() < 0.2 else usable) for _ in range(rng.randint(2, 8))]
        cut = rng.randrange(1, len(ids))
        prompt, output = ids[:cut], ids[cut:]
        text = kit.text(output, prompt=prompt)
        assert kit.text(output, prompt=prompt, cuts=random_cuts(rng, output)) == text
        if kit is kits["unigram"]:  # an encoder-decoder model starts a text of its own
            assert text == kit.decode(output)
            compared += 1
            continue
        assert kit.codec.decode(prompt, final=False) + text == kit.codec.decode(ids)
        if BAD not in kit.decode(ids):
            assert kit.codec.decode(ids) == kit.decode(ids)
            compared += 1
    assert compared > 20


def test_random_bytes_are_decoded_as_python_decodes_them(kit):
    rng = random.Random(1)
    alphabet = "a東🦩é".encode() + b"\xed\xa0\x80"
    ids = dict(zip(alphabet, byte_ids(kit, alphabet), strict=True))
    for _ in range(200):
        data = bytes(rng.choices(alphabet, k=rng.randint(1, 12)))
        assert kit.text([ids[byte] for byte in data]) == data.decode(errors="replace")


def test_a_character_cut_off_by_max_tokens_is_one_replacement_at_the_end(kit):
    ids = byte_ids(kit, "a🦩".encode()[:-1])
    assert [delta.text for delta in kit.run(ids)] == ["a", "", "", BAD]
    assert kit.text(ids, cuts=[]) == "a" + BAD


def test_a_character_begun_by_the_prompt_belongs_to_the_reply(kit):
    ids = byte_ids(kit, "ab🦩c".encode())
    for cut in (3, 4, 5):
        assert kit.text(ids[cut:], prompt=ids[:cut]) == "🦩c"
        assert kit.codec.decode(ids[:cut], final=False) == "ab"


def test_text_keeps_flowing_through_thousands_of_invalid_bytes(kit):
    assert [delta.text for delta in kit.run(byte_ids(kit, b"\x80") * 3000)] == [BAD] * 3000


def test_the_tokenizer_is_asked_for_a_bounded_window_at_most(any_kit, monkeypatch):
    vocabulary, sizes = any_kit.codec.vocabulary, [0]
    decode = vocabulary.decode
    monkeypatch.setattr(vocabulary, "decode", lambda ids: sizes.append(len(ids)) or decode(ids))
    ids = any_kit.ids("she opened the door " * 100)
    any_kit.run(ids, prompt=ids)
    assert max(sizes) <= 16


def test_an_end_token_is_among_the_ids_but_not_in_the_text(kit):
    (delta,) = kit.run([kit.tokenizer.eos_token_id], finish="stop")
    assert (delta.text, delta.token_ids) == ("", [kit.tokenizer.eos_token_id])
    assert delta.finish_reason == "stop"
    ids = byte_ids(kit, b"xy")
    (delta,) = kit.run(ids, cuts=[], finish="stop", stop_token_ids=ids[1:])
    assert (delta.text, delta.token_ids) == ("x", ids)


def test_a_reply_keeps_its_leading_space_only_where_it_continues_text(kits):
    kit = kits["sentencepiece"]
    assert kit.text(kit.ids("door"), prompt="She opened the") == " door"
    assert kit.text(kit.ids("door"), prompt="") == "door"
    t5 = kits["unigram"]
    assert t5.text(t5.ids("the door"), prompt="She opened") == "the door"


def test_added_tokens_are_text_and_ids_without_a_token_are_not(kits):
    kit = kits["sentencepiece"]
    added = kit.tokenizer.convert_tokens_to_ids(["<think>", "é_added"])
    assert kit.text([*added, len(kit.tokenizer) + 5]) == "<think>é_added"


def test_decode_can_spell_special_tokens(any_kit):
    ids = any_kit.tokenizer.encode("she opened") + any_kit.tokenizer.all_special_ids[:1]
    expected = any_kit.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    assert any_kit.codec.decode(ids, keep_special=True) == expected


def test_logprobs_carry_each_tokens_own_bytes(kit):
    first, second = byte_ids(kit, "é".encode())
    end = kit.tokenizer.eos_token_id
    step = Step(
        [first],
        logprobs=[Logprobs(-1.0, [(end, -0.5), (10**6, -2.0)])],
    )
    reply = kit.reply(prompt=[first, second])
    delta, scored = reply.push(step), reply.prompt_logprobs([None, Logprobs(-3.0)])
    (entry,) = delta.logprobs
    assert (entry.token_id, entry.piece, entry.logprob) == (first, b"\xc3", -1.0)
    assert [top.text for top in entry.top] == [kit.tokenizer.eos_token, ""]
    assert [entry.piece for entry in scored] == [b"\xc3", b"\xa9"]
    assert math.isnan(scored[0].logprob)
    assert scored[1].logprob == -3.0


def test_a_step_without_ids_ends_a_reply_that_only_read_its_prompt(smol):
    delta = smol.reply().push(Step([], "length"))
    assert (delta.text, delta.token_ids, delta.finish_reason) == ("", [], "length")


def test_cancelling_sends_the_text_that_was_held(smol):
    reply = smol.reply(stop=["one two"])
    assert reply.push(Step(smol.ids("zero one"))).text == "zero "
    delta = reply.cancel()
    assert (delta.offset, delta.text, delta.finish_reason) == (5, "one", "cancelled")
