import random

import pytest

from tokenline.contract import Logprobs, Sampling, Step
from tokenline.text.decode.stops import StopFilter, StopStrings


def by_search(pieces, stops):
    """The text that may be sent after each piece, by searching all of it again."""
    text = ""
    for piece in pieces:
        text += piece
        if starts := [text.find(stop) for stop in stops if stop in text]:
            yield text[: min(starts)], True
            return
        ends = range(len(text) + 1)
        yield text[: next(i for i in ends if any(s.startswith(text[i:]) for s in stops))], False


def by_filter(pieces, stops):
    stop_filter, sent = StopFilter(StopStrings(stops)), ""
    for piece in pieces:
        sent += stop_filter.push(piece)
        yield sent, stop_filter.stopped
        if stop_filter.stopped:
            return


def test_overlapping_stop_strings_agree_with_a_plain_search():
    rng = random.Random(0)

    def words(count, shortest, longest):
        return [
            "".join(rng.choices("ab東", k=rng.randint(shortest, longest))) for _ in range(count)
        ]

    for _ in range(2000):
        pieces, stops = words(8, 0, 3), words(rng.randint(1, 4), 2, 6)
        assert list(by_filter(pieces, stops)) == list(by_search(pieces, stops))


def test_work_per_character_does_not_grow_with_the_stop_strings():
    class Counted(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    strings = StopStrings("a" * length + "b" for length in range(500, 600))
    strings._next = Counted(strings._next)
    stop_filter, text = StopFilter(strings), ("a" * 700 + "c") * 10
    assert "".join(map(stop_filter.push, text)) == text
    assert strings._next.reads <= 4 * len(text)


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("opened the", "She "),
        ("pen", "She o"),
        ("e d", "She opened th"),
        ("🦩", "She opened the door"),
    ],
)
def test_nothing_of_a_stop_string_or_after_it_is_sent(kit, stop, expected):
    deltas = kit.run(kit.ids("She opened the door🦩 and left"), stop=[stop])
    assert "".join(delta.text for delta in deltas).lstrip() == expected
    assert deltas[-1].finish_reason == "stop"


def test_a_reply_that_ends_on_the_start_of_a_stop_string_sends_it(smol):
    deltas = smol.run(smol.ids("one two"), stop=[" two three"])
    assert [(d.text, d.finish_reason) for d in deltas] == [("one", None), (" two", "length")]


def test_ids_and_logprobs_end_at_the_token_that_completes_the_stop_string(smol):
    ids = smol.ids("one two three four")
    delta = smol.reply(stop=["o th"]).push(Step(ids, "length", [Logprobs(-1.0)] * 4))
    assert (delta.text, delta.token_ids, delta.finish_reason) == ("one tw", ids[:3], "stop")
    assert [entry.token_id for entry in delta.logprobs] == ids[:3]


def test_a_stop_string_completed_within_min_tokens_is_text(smol):
    ids = smol.ids("one, two, three, four")
    texts = [smol.text(ids, stop=[","], sampling=Sampling(min_tokens=n)) for n in (1, 2, 4)]
    assert texts == ["one", "one, two", "one, two, three"]


def test_a_special_token_neither_breaks_nor_makes_a_stop_string(smol):
    ids = smol.ids("one two<|im_start|> three four")
    assert smol.text(ids, stop=["two three"]) == "one "
    assert smol.text(ids, stop=["<|im_start|>"]) == "one two three four"
