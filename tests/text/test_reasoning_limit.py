"""A reasoning budget over a scripted runner, in each format of reasoning."""

from contextlib import aclosing
from dataclasses import replace

import pytest

from tests.support.fake import FakeRunner
from tests.text.templates import tool
from tokenline.contract import Job, Sampling, Step
from tokenline.engine.reasoning_limit import ReasoningLimit
from tokenline.events import Done, join_choices
from tokenline.request import Request

THOUGHT = "one two one two one two one two"
ANALYSIS = "<|channel|>analysis<|message|>"
# What each template leaves the model to write before its reasoning, and what must close it.
FORMATS = {
    "qwen3": ("<think>", "\n</think>\n\n"),
    "qwen3_5_think": ("", "\n</think>\n\n"),
    "mistral_medium_3_5": ("[THINK]", "[/THINK]"),
    "gemma4_v5": ("<|channel>thought", "<channel|>"),
    "gptoss": (ANALYSIS, "<|end|><|start|>assistant<|channel|>final<|message|>"),
}


class Speculating(FakeRunner):
    """Writes its whole reply in one step."""

    async def generate(self, job):
        steps = [step async for step in super().generate(job)]
        yield Step([step.token_ids[0] for step in steps], steps[-1].finish_reason)


async def run(kit, script, afterwards="Yes", *, runner=None, max_tokens=99, stops=False, **fields):
    """The whole choice, its reply and the runner. With `stops`, the job is stopped at each step."""
    runner = runner or FakeRunner()
    runner.script, runner.afterwards = kit.ids(script), kit.ids(afterwards)
    request = Request(messages=[{"role": "user", "content": "Rain?"}], **fields)
    prompt, end_ids = kit.codec.encode(request, 10_000), kit.codec.end_ids
    job = Job(
        prompt_ids=prompt.ids, max_tokens=max_tokens, sampling=request.sampling, end_ids=end_ids
    )
    limit = await ReasoningLimit.prepare(prompt, job, kit.codec.vocabulary, None, runner)
    reply, deltas = kit.codec.reply(request, prompt, 0, end_ids), []
    while not (deltas and deltas[-1].finish_reason):
        job = replace(job, output_ids=[token for delta in deltas for token in delta.token_ids])
        async with aclosing(limit.generate(runner, job, reply)) as steps:
            async for step in steps:
                deltas.append(reply.push(step))
                if stops:
                    break
    assert runner.running == 0
    return join_choices([*deltas, Done(None)])[0][0], reply, runner


@pytest.mark.parametrize("tokenizer", ["special tags", "added tags"])
@pytest.mark.parametrize("name", FORMATS)
async def test_reasoning_is_closed_at_its_budget(real, name, tokenizer):
    kit, (opener, closing) = real(name, tokenizer), FORMATS[name]
    script = kit.ids(opener) + kit.ids("\n" + THOUGHT)
    kept = script[: len(kit.ids(opener)) + 4]
    for runner in (FakeRunner(), Speculating()):
        choice, reply, _ = await run(kit, f"{opener}\n{THOUGHT}", runner=runner, reasoning_budget=4)
        assert choice.token_ids[:-1] == kept + kit.ids(closing) + kit.ids("Yes")
        assert (choice.reasoning.strip(), choice.text) == (kit.decode(kept[-3:]), "Yes")
        assert (reply.num_reasoning_tokens, choice.finish_reason) == (4, "stop")
        assert list(runner.jobs[1].output_ids) == kept + kit.ids(closing)


async def test_a_job_may_be_stopped_and_continued_at_any_step(real):
    kit, script = real("gptoss"), ANALYSIS + THOUGHT
    whole, _, _ = await run(kit, script, "Y", reasoning_budget=3)
    stopped, _, _ = await run(kit, script, "", reasoning_budget=3, stops=True)
    assert stopped.token_ids == whole.token_ids[:-2] + whole.token_ids[-1:]


async def test_a_model_that_keeps_to_its_budget_is_left_alone(real):
    kit, script = real("qwen3"), f"<think>one</think>{THOUGHT}"
    choice, reply, runner = await run(kit, script, reasoning_budget=3)
    assert (choice.reasoning, choice.text, len(runner.jobs)) == ("one", THOUGHT, 1)
    assert reply.num_reasoning_tokens == len(kit.ids("one"))


async def test_the_budget_cuts_no_character_and_no_closing_tag(real):
    choice, _, _ = await run(real("qwen3_5_think"), "🦩🦩🦩", reasoning_budget=1)
    assert (choice.reasoning, choice.text) == ("🦩\n", "Yes")
    spelled = real("qwen3_5_think", "tekken")
    budget = len(spelled.ids("one </"))
    choice, _, _ = await run(spelled, "one </think>No", reasoning_budget=budget)
    assert (choice.reasoning, choice.text) == ("one ", "No")


@pytest.mark.parametrize("off", [{"thinking": False}, {"reasoning_effort": "none"}])
async def test_off_closes_a_block_that_the_model_opens_regardless(real, off):
    choice, reply, _ = await run(real("gptoss"), ANALYSIS + THOUGHT, **off)
    assert (choice.reasoning, choice.text, reply.num_reasoning_tokens) == ("", "Yes", 0)


async def test_gpt_oss_may_still_call_a_tool_but_not_reason_again(real):
    kit, fields = real("gptoss"), {"reasoning_budget": 2, "tools": [tool("weather")]}
    call = "<|channel|>commentary to=functions.weather<|message|>{}"
    choice, _, _ = await run(kit, ANALYSIS + THOUGHT, call, **fields)
    assert [call.name for call in choice.tool_calls] == ["weather"]
    choice, reply, _ = await run(kit, ANALYSIS + THOUGHT, ANALYSIS, **fields)
    assert ANALYSIS + FORMATS["gptoss"][1] in kit.tokenizer.decode(choice.token_ids)
    assert reply.num_reasoning_tokens == 2


async def test_closing_tokens_count_toward_max_tokens_and_have_logprobs(real):
    sampling = Sampling(logprobs=1, prompt_logprobs=0)
    choice, _, runner = await run(
        real("qwen3_5_think"), THOUGHT, reasoning_budget=2, max_tokens=4, sampling=sampling
    )
    assert (len(choice.token_ids), choice.finish_reason) == (4, "length")
    assert [entry.token_id for entry in choice.logprobs] == choice.token_ids
    assert [job.sampling.prompt_logprobs for job in runner.jobs] == [0, None, None]


@pytest.mark.parametrize("name", ["qwen3", "gemma4_v5", "mistral_medium_3_5"])
def test_on_and_off_reach_a_template_with_a_switch_or_only_an_effort(real, name):
    def rendered(**fields):
        return real(name).render(messages=[{"role": "user", "content": "Rain?"}], **fields)

    on, off = rendered(reasoning_effort="high"), rendered(reasoning_effort="none")
    assert on != off
    assert rendered(thinking=True) == rendered(reasoning_budget=9) == on
    assert rendered(thinking=False, reasoning_budget=9) == rendered(reasoning_budget=0) == off


@pytest.mark.parametrize(
    ("name", "output"),
    [
        (
            "gemma4_v5",
            '<|channel>thought\nHm<channel|><|tool_call>call:f{a:<|"|>b<|"|>}<tool_call|>',
        ),
        ("qwen3", '<think>Hm</think><tool_call>{"name": "f", "arguments": {"a": "b"}}</tool_call>'),
    ],
)
def test_tags_are_read_even_when_special_tokens_are_spelled_out(real, name, output):
    chat = {"messages": [{"role": "user", "content": "Rain?"}], "tools": [tool("f")]}
    read = real(name).read(output, skip_special_tokens=False, **chat)
    assert read == ("Hm", "", [("f", {"a": "b"})])
