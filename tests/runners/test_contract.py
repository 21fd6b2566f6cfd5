"""What every runner promises. The references are transformers and peft, in float32."""

import asyncio
import collections
import dataclasses
import json

import jsonschema
import pytest
import torch

from tests.support.compare import NEAR_TIE, assert_greedy, reference_logprobs
from tests.support.grammars import json_grammar, lark_grammar
from tests.support.runners import CONTEXT, EOS, Bytes, eventually, job, prompt, run, run_together
from tokenline.contract import Lora
from tokenline.errors import AdapterError, BadRequestError, TokenlineError

VOCABULARY = Bytes()
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 4},
        "sizes": {
            "type": "array",
            "items": {"type": "integer", "minimum": 1, "maximum": 99},
            "maxItems": 3,
        },
    },
    "required": ["name", "sizes"],
    "additionalProperties": False,
}
# More than a grammar's parser will follow at once.
RIVALS = [{"type": "object", "properties": {f"k{n}": {"type": "null"}}} for n in range(2500)]


@pytest.fixture(params=["pytorch", "compiled", pytest.param("vllm", marks=pytest.mark.vllm)])
def runner(request):
    return request.getfixturevalue(f"{request.param}_runner")


@pytest.fixture
def base(tiny_kit):
    return tiny_kit.references[None]


def assert_scores(entries, expected, token_ids, count):
    """`expected` is [len(token_ids), vocab]."""
    for entry, row, token in zip(entries, expected, token_ids, strict=True):
        assert entry.logprob == pytest.approx(row[token].item(), abs=1e-3)
        scores = [score for _, score in entry.top]
        assert scores == pytest.approx(row.topk(count).values.tolist(), abs=1e-3)
        assert scores == pytest.approx([row[other].item() for other, _ in entry.top], abs=1e-3)


def text_of(ids):
    return b"".join(Bytes.pieces[token] for token in ids).decode()


async def test_it_reports_the_model_and_is_ready(runner):
    assert (runner.info.context_length, runner.info.vocab_size) == (CONTEXT, len(Bytes.pieces))
    assert runner.status().ready
    assert runner.status().alive


async def test_greedy_ids_are_the_references_alone_and_in_a_batch(runner, base):
    jobs = [job(prompt(length, seed=length), 12, logprobs=0) for length in (1, 7, 40, 200)]
    results = [await run(runner, jobs[1]), *await run_together(runner, jobs)]
    for asked, result in zip([jobs[1], *jobs], results, strict=True):
        assert (len(result.ids), result.finish_reason) == (12, "length")
        assert_greedy(base, asked.prompt_ids, result.ids, result.scores)


async def test_an_end_id_ends_the_job_and_is_among_its_ids(runner):
    free = (await run(runner, job(prompt(9)))).ids
    ended = await run(runner, job(prompt(9), end_ids={free[4]}))
    assert (ended.ids, ended.finish_reason) == (free[: free.index(free[4]) + 1], "stop")


async def test_an_end_id_in_the_last_place_is_a_stop(runner):
    result = await run(runner, job(prompt(9), 1, end_ids={7}, logit_bias={7: 100}))
    assert (result.ids, result.finish_reason) == ([7], "stop")


@pytest.mark.parametrize("min_tokens", [0, 3])
async def test_the_models_own_end_id_is_an_ordinary_token_unless_the_job_names_it(
    runner, min_tokens
):
    asked = job(prompt(9), 4, end_ids={7}, logit_bias={EOS: 100}, min_tokens=min_tokens)
    result = await run(runner, asked)
    assert (result.ids, result.finish_reason) == ([EOS] * 4, "length")


async def test_min_tokens_holds_back_the_end_ids(runner):
    asked = job(prompt(9), end_ids={7, EOS}, logit_bias={7: 100, EOS: 60}, min_tokens=3)
    result = await run(runner, asked)
    assert result.ids[3:] == [7]
    assert not {7, EOS} & set(result.ids[:3])


async def test_prompt_and_output_may_fill_the_context(runner, base):
    result = await run(runner, job(prompt(CONTEXT - 5), 5))
    assert (len(result.ids), result.finish_reason) == (5, "length")
    assert_greedy(base, prompt(CONTEXT - 5), result.ids)


async def test_logprobs_are_raw_with_as_many_alternatives_as_each_job_asks(runner, base):
    shaping = {"temperature": 1.7, "top_k": 30, "logit_bias": {9: 8}, "repetition_penalty": 1.5}
    jobs = [job(prompt(6), logprobs=count, seed=count, **shaping) for count in (0, 1, 5, 20)]
    for asked, result in zip(jobs, await run_together(runner, jobs), strict=True):
        expected = reference_logprobs(base, asked.prompt_ids, result.ids)
        assert_scores(result.logprobs, expected, result.ids, asked.sampling.logprobs)


async def test_no_logprobs_come_unless_asked_for(runner):
    plain, _ = await run_together(runner, [job(prompt(6)), job(prompt(6), logprobs=3)])
    assert all(step.logprobs is None and step.prompt_logprobs is None for step in plain.steps)


@pytest.mark.parametrize(
    ("length", "max_tokens", "count"), [(1, 0, 2), (9, 0, 0), (200, 4, 20), (CONTEXT, 0, 2)]
)
async def test_prompt_logprobs_come_once_even_for_a_cached_prompt(
    runner, base, length, max_tokens, count
):
    ids = prompt(length)
    await run(runner, job(ids[: CONTEXT - 1], 1))
    result = await run(runner, job(ids, max_tokens, prompt_logprobs=count))
    assert (len(result.ids), result.finish_reason) == (max_tokens, "length")
    first, *rest = result.steps[0].prompt_logprobs
    assert first is None
    expected = reference_logprobs(base, ids[:1], ids[1:])[: length - 1]
    assert_scores(rest, expected, ids[1:], count)


async def test_a_prompt_seen_before_is_counted_as_cached_and_gives_the_same_ids(runner, base):
    ids = prompt(270, seed=101)
    first, again = [await run(runner, job(ids, logprobs=0)) for _ in range(2)]
    assert first.steps[0].cached_tokens == 0
    assert 256 <= again.steps[0].cached_tokens < 270
    assert_greedy(base, ids, again.ids, again.scores)


@pytest.mark.parametrize("seed", [0, -1, 2**63 - 1, -(2**63)])
async def test_a_seed_gives_the_same_sample_alone_and_beside_others(runner, seed):
    seeded = job(prompt(120), 12, temperature=1.0, seed=seed)
    others = [job(prompt(30 + n, seed=n), 12, temperature=1.0) for n in range(3)]
    alone = await run(runner, seeded)
    assert (await run_together(runner, [*others, seeded]))[-1].ids == alone.ids


async def test_other_seeds_and_no_seed_give_other_samples(runner):
    jobs = [job(prompt(5), 16, temperature=1.5, seed=seed) for seed in (1, 2, None, None)]
    assert len({tuple(result.ids) for result in await run_together(runner, jobs)}) == 4


async def test_samples_follow_the_tempered_distribution(runner, base):
    jobs = [job(prompt(3), 1, temperature=0.5, top_k=4, seed=seed) for seed in range(400)]
    counts = collections.Counter(result.ids[0] for result in await run_together(runner, jobs))
    best = reference_logprobs(base, prompt(3), [0])[0].topk(4)
    assert set(counts) <= set(best.indices.tolist())
    shares = [counts[token] / 400 for token in best.indices.tolist()]
    assert shares == pytest.approx((best.values / 0.5).softmax(0).tolist(), abs=0.08)


@pytest.mark.parametrize(
    "narrowing",
    [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}, {"temperature": 1e-4}, {"temperature": 1e-40}],
    ids=str,
)
async def test_the_narrowest_sampling_is_greedy(runner, base, narrowing):
    result = await run(runner, job(prompt(8), 24, **{"temperature": 1.0, **narrowing}))
    assert_greedy(base, prompt(8), result.ids)


async def test_a_top_k_beyond_the_vocabulary_is_off(runner):
    jobs = [job(prompt(8), temperature=1.0, seed=3, top_k=top_k) for top_k in (0, 2**62)]
    assert (await run(runner, jobs[0])).ids == (await run(runner, jobs[1])).ids


async def test_bias_comes_before_the_penalties_which_count_what_they_should(runner, base):
    ids, bias = prompt(20), {prompt(20)[0]: 6.0, 11: 5.0}
    penalties = {"repetition_penalty": 1.3, "presence_penalty": 0.6, "frequency_penalty": 0.9}
    output = (await run(runner, job(ids, 30, logit_bias=bias, **penalties))).ids
    rows = base(input_ids=torch.tensor([ids + output])).logits[0, len(ids) - 1 : -1]
    for place, logits in enumerate(rows):
        logits[list(bias)] += torch.tensor(list(bias.values()))
        seen = list({*ids, *output[:place]})
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / 1.3, logits[seen] * 1.3)
        for token, count in collections.Counter(output[:place]).items():
            logits[token] -= 0.6 + 0.9 * count
        assert logits.max() - logits[output[place]] <= NEAR_TIE
    assert len(set(output)) < len(output)


async def test_a_grammar_gives_valid_json_and_then_an_end_id(runner):
    grammar = json_grammar(SCHEMA, VOCABULARY)
    blanks = {Bytes.pieces.index(blank): 20 for blank in (b" ", b"  ", b"\n")}
    jobs = [
        job(prompt(5), 90, end_ids={EOS}, grammar=grammar, temperature=1.0, seed=seed, **options)
        for seed, options in enumerate([{}, {}, {}, {"logit_bias": blanks}, {"min_tokens": 80}])
    ]
    for result in await run_together(runner, jobs):
        assert (result.ids[-1], result.finish_reason) == (EOS, "stop")
        jsonschema.validate(json.loads(text_of(result.ids[:-1])), SCHEMA)


async def test_a_grammar_that_does_not_compile_is_refused_by_the_check(runner):
    grammar = json_grammar({"type": 7}, VOCABULARY, param="tools")
    with pytest.raises(BadRequestError) as refusal:
        await runner.check(job(prompt(5), end_ids={EOS}, grammar=grammar))
    assert refusal.value.param == "tools"


PAD, BOS, LETTER, PAIR = 0, 1, Bytes.pieces.index(b"a"), Bytes.pieces.index(b"na")
CALL = f'start: TEXT (<[{BOS}]> %json {{"const": 7}})?\nTEXT: /[a-z]{{2,}}/'


@pytest.mark.parametrize(
    ("rules", "end_ids", "liked", "expected"),
    [
        (CALL, {EOS}, [BOS, LETTER], [LETTER, LETTER, BOS, Bytes.pieces.index(b"7"), EOS]),
        (CALL, {EOS}, [EOS, LETTER], [LETTER, LETTER, EOS]),
        (CALL, {EOS, PAD}, [PAD, LETTER], [LETTER, LETTER, PAD]),
        (f'start: "a" <[{PAD}]>', {EOS, PAD}, [EOS], [LETTER, PAD]),
        (f'start: "a" <[{EOS}]>', {EOS, PAD}, [PAD], [LETTER, EOS]),
        (f'start: <[{PAIR}]> "a"', {EOS}, [LETTER], [PAIR, LETTER, EOS]),
    ],
    ids=["call", "free text", "second end id", "named end id", "named eos", "plain token by id"],
)
async def test_a_grammar_may_hold_free_text_and_name_tokens(
    runner, rules, end_ids, liked, expected
):
    bias = dict(zip(liked, [100, 50], strict=False))
    grammar = lark_grammar(rules, VOCABULARY)
    result = await run(runner, job(prompt(5), end_ids=end_ids, grammar=grammar, logit_bias=bias))
    assert (result.ids, result.finish_reason) == (expected, "stop")


@pytest.mark.parametrize(
    "grammar",
    [
        lark_grammar('start: "ab" %json {"$ref": "#"}', VOCABULARY, param="tools"),
        json_grammar(
            {"type": "array", "minItems": 1, "items": {"anyOf": RIVALS}}, VOCABULARY, param="tools"
        ),
    ],
    ids=["empty", "ambiguous"],
)
async def test_a_grammar_that_fails_in_use_ends_its_own_job_with_an_error(runner, base, grammar):
    beside = asyncio.create_task(run(runner, job(prompt(5), 30)))
    with pytest.raises(TokenlineError, match="cannot be enforced") as refusal:
        await run(runner, job(prompt(5), 30, end_ids={EOS, PAD}, grammar=grammar))
    assert refusal.value.param == "tools"
    assert_greedy(base, prompt(5), (await beside).ids)


async def test_adapters_give_pefts_output_alone_and_mixed_with_the_base(runner, tiny_kit):
    names, ids = [None, "plain", None, "uneven", "plain"], prompt(140, seed=7)
    jobs = [job(ids, 10, adapter=tiny_kit.digest(name), logprobs=0) for name in names]
    alone = [await run(runner, each) for each in jobs]
    for name, result in zip(names * 2, alone + await run_together(runner, jobs), strict=True):
        assert_greedy(tiny_kit.references[name], ids, result.ids, result.scores)
    assert len({tuple(result.ids) for result in alone}) == 3


async def test_prompt_logprobs_are_each_jobs_own_in_a_mixed_batch(runner, tiny_kit):
    names, ids = ["plain", None, "uneven"], prompt(11)
    jobs = [job(ids, 2, adapter=tiny_kit.digest(name), prompt_logprobs=1) for name in names]
    for name, result in zip(names, await run_together(runner, jobs), strict=True):
        expected = reference_logprobs(tiny_kit.references[name], ids[:1], ids[1:])
        assert_scores(result.steps[0].prompt_logprobs[1:], expected, ids[1:], 1)


async def test_adapters_come_and_go_while_a_job_runs(runner, tiny_kit):
    running = asyncio.create_task(
        run(runner, job(prompt(4), 100, adapter=tiny_kit.digest("plain")))
    )
    for name in ("uneven", "plain", "uneven"):
        adapter = dataclasses.replace(tiny_kit.adapters[name], digest=f"visiting-{name}")
        loaded = await runner.load_adapter(adapter)
        assert loaded.size_bytes > 0
        assert loaded.vocab_size == len(Bytes.pieces)
        result = await run(runner, job(prompt(6), adapter=adapter.digest))
        assert_greedy(tiny_kit.references[name], prompt(6), result.ids)
        await runner.unload_adapter(adapter.digest)
    assert_greedy(tiny_kit.references["plain"], prompt(4), (await running).ids)


@pytest.mark.parametrize(
    ("module", "width", "cause"),
    [
        ("model.layers.0.self_attn.q_proj", 64, "another base model"),
        ("model.layers.9.self_attn.q_proj", 128, "match no linear"),
    ],
)
async def test_an_adapter_that_does_not_fit_is_refused_and_the_runner_goes_on(
    runner, tiny_kit, base, module, width, cause
):
    plain = tiny_kit.adapters["plain"]
    loras = {**plain.loras, module: Lora(torch.ones(8, width), torch.ones(128, 8))}
    with pytest.raises(AdapterError, match=cause):
        await runner.load_adapter(dataclasses.replace(plain, digest="misfit", loras=loras))
    assert_greedy(base, prompt(6), (await run(runner, job(prompt(6)))).ids)


async def test_more_jobs_than_may_run_wait_and_cancelling_frees_them_all(runner):
    jobs = [job(prompt(4, seed=seed), CONTEXT - 4) for seed in range(40)]
    tasks = [asyncio.create_task(run(runner, each)) for each in jobs]
    await eventually(lambda: runner.status().running == 8 and runner.status().kv_usage > 0)
    assert runner.status().waiting > 0
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    await eventually(lambda: runner.status().kv_usage == 0)
    assert (runner.status().running, runner.status().waiting) == (0, 0)


async def test_closing_the_generator_cancels_the_job(runner):
    steps = runner.generate(job(prompt(4), CONTEXT - 4))
    await anext(steps)
    await steps.aclose()
    # Had it gone on, it would still be running when this much shorter job ends.
    await run(runner, job(prompt(4), 5))
    await run(runner, job(prompt(4), 1))
    assert runner.status().running + runner.status().waiting == 0
