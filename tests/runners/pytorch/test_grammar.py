import json

import jsonschema

from tests.support.grammars import json_grammar, lark_grammar
from tests.support.toy import END, VOCABULARY, Rig
from tokenline.contract import Job, Sampling
from tokenline.grammars.matcher import Matcher

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 2},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
    "$defs": {
        "pet": {
            "type": "object",
            "properties": {"kind": {"enum": ["猫", "dog"]}, "tame": {"type": "boolean"}},
            "required": ["kind"],
            "additionalProperties": False,
        }
    },
}


def replies(schema, count=1, end_ids=(END,), **options):
    """The text, the last id and the finish reason of each of `count` samples."""
    rig = Rig(num_pages=1000)
    shared = {"grammar": json_grammar(schema, VOCABULARY), "end_ids": frozenset(end_ids)}
    jobs = [
        Job(prompt_ids=[1], max_tokens=200, sampling=Sampling(seed=seed, **options), **shared)
        for seed in range(count)
    ]
    for task in rig.run(*jobs):
        ids = rig.ids(task)
        text = b"".join(VOCABULARY.pieces[token] for token in ids if token not in end_ids)
        yield text.decode(), ids[-1], rig.outcomes[task][-1].finish_reason


def test_every_sample_of_a_random_model_is_valid_and_then_ends():
    samples = list(replies(PERSON, 100))
    assert len(set(samples)) > 90
    for text, last, reason in samples:
        jsonschema.validate(json.loads(text), PERSON)
        assert (last, reason) == (END, "stop")


def test_a_model_that_loves_whitespace_cannot_pad_even_if_the_schema_asks():
    schema = {"const": {"a": [1, 2]}, "x-guidance": {"whitespace_pattern": r"\s+"}}
    bias = dict.fromkeys([*b" \n\t\r", VOCABULARY.pieces.index(b"  ")], 100)
    ((text, _, _),) = replies(schema, logit_bias=bias)
    assert text == '{"a": [1, 2]}'


def test_special_unused_and_end_ids_stay_out_of_strings():
    bias = dict.fromkeys([END, END + 1, len(VOCABULARY.pieces), 299, 0xFF, ord("x")], 100)
    schema = {"type": "string", "minLength": 20, "maxLength": 20}
    ((text, last, _),) = replies(schema, end_ids=[ord("x")], logit_bias=bias)
    assert len(json.loads(text)) == 20 and "<end>" not in text
    assert last == ord("x")


def test_without_end_ids_the_job_stops_with_the_value():
    assert list(replies({"const": [1]}, end_ids=())) == [("[1]", ord("]"), "stop")]


def test_min_tokens_holds_while_the_grammar_can_go_on():
    eager = {"logit_bias": {END: 100, ord("1"): 50}, "min_tokens": 5}
    assert list(replies({"type": "integer"}, **eager)) == [("11111", END, "stop")]
    assert list(replies({"const": 1}, **eager)) == [("1", END, "stop")]


def test_a_large_schema_compiles():
    names = [f"choice number {index}" for index in range(5000)]
    ((text, _, _),) = replies({"enum": names})
    assert json.loads(text) in names


def test_an_end_id_that_is_text_cannot_cut_free_text_before_it_may_end():
    grammar = lark_grammar('start: /[a-z]{3}/ "." /[a-z]*/', VOCABULARY)
    sampling = Sampling(temperature=0, logit_bias={ord("x"): 100, ord("a"): 50})
    job = Job(prompt_ids=[1], max_tokens=9, sampling=sampling, end_ids={ord("x")}, grammar=grammar)
    rig = Rig()
    assert bytes(rig.ids(*rig.run(job))) == b"aaa.x"


def test_slow_masks_take_turns_and_hold_up_neither_cheap_ones_nor_free_jobs(monkeypatch):
    slow = lark_grammar("start: /[a-y]{12}/", VOCABULARY, param="slow")
    cheap = lark_grammar("start: /[a-z]{12}/", VOCABULARY)
    prepare = Matcher.prepare

    def priced(matcher):
        is_new = prepare(matcher) > 0
        return is_new * (1.0 if matcher._param == "slow" else 0.001)

    def run(mask_seconds):
        rig = Rig(mask_seconds=mask_seconds)
        shared = {"prompt_ids": [1, 2], "max_tokens": 12}
        grammars = [slow] * 8 + [cheap, None]
        jobs = [Job(**shared, grammar=g, sampling=Sampling(seed=n)) for n, g in enumerate(grammars)]
        tasks = rig.run(*jobs)
        steps = [{span.sequence_id for span in spans} for spans in rig.model.steps]
        return [rig.ids(task) for task in tasks], [task.id for task in tasks], steps

    monkeypatch.setattr(Matcher, "prepare", priced)
    outputs, (*slow_ids, cheap_id, free_id), steps = run(mask_seconds=1.5)
    assert max(len(step & set(slow_ids)) for step in steps[1:]) == 2
    assert all(free_id in step for step in steps[:12])
    assert not any(cheap_id in step for step in steps[20:]) and len(steps) > 30
    assert outputs == run(mask_seconds=1000)[0]
