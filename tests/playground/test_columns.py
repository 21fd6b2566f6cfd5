"""Columns, their histories, and the adapters and versions that they offer."""

import json

import httpx
import pytest

from benchmarks.assets import AdapterSet
from tests.playground.browser import expect
from tests.playground.conftest import ADMIN_KEY
from tests.support.models import hub_folder

pytestmark = pytest.mark.browser

ADMIN = {"X-API-Key": ADMIN_KEY}


def push(server, name, folder):
    url = f"{server.url}/v1/adapters/{name}"
    reply = httpx.put(url, json={"source": str(folder)}, headers=ADMIN, timeout=60)
    return reply.raise_for_status().json()


@pytest.fixture
async def compared(ui, tuned):
    """The base model and butler have each answered "Hi" with their own name."""

    async def answer(route):
        name = route.request.post_data_json.get("adapter", "base")
        delta = {"offset": 0, "text": f"I am {name}", "token_ids": [1], "finish_reason": "stop"}
        events = [{"type": "start", "id": "gen-1"}, {"type": "delta", **delta}, {"type": "done"}]
        lines = (json.dumps(event | {"seq": seq}) + "\n" for seq, event in enumerate(events))
        await route.fulfill(body="".join(lines))

    await ui.page.route("**/v1/stream", answer)
    await ui.open(tuned.url)
    await ui.button("+ Compare").click()
    await ui.say()
    return ui


async def test_a_column_that_is_added_again_has_its_own_history_under_its_own_picker(compared):
    await compared.button("Remove column 1").click()
    await expect(compared.headings).to_have_text(["butler"])
    await compared.button("+ Compare").click()
    await compared.say("More")
    await expect(compared.headings).to_have_text(["butler", "Base model"] * 2)
    await expect(compared.texts).to_have_text(["I am butler", "I am base"] * 2)
    assert compared.histories[2:] == [["Hi", "I am butler", "More"], ["Hi", "I am base", "More"]]


async def test_histories_follow_the_models_when_pickers_are_swapped(compared):
    await compared.field("Adapter of column 1").select_option("butler")
    await compared.field("Adapter of column 2").select_option("Base model")
    await compared.say("More")
    await expect(compared.headings).to_have_text(["butler", "Base model"] * 2)
    assert compared.histories[2:] == [["Hi", "I am butler", "More"], ["Hi", "I am base", "More"]]


async def test_a_new_model_says_whose_reply_it_is_given(compared):
    await compared.button("+ Compare").click()
    await expect(compared.page.locator(".no-reply")).to_contain_text("the reply of Base model")
    await compared.say("More")
    assert compared.sent[-1]["adapter"] == "pirate"
    assert compared.histories[-1] == ["Hi", "I am base", "More"]


async def test_the_replies_of_a_removed_column_can_still_be_read(compared):
    await compared.button("Remove column 2").click()
    await compared.page.get_by_text("Replies from removed columns").click()
    await expect(compared.page.get_by_text("I am butler").first).to_be_visible()


async def test_a_blend_that_names_one_adapter_twice_has_a_plain_weight(ui, tuned):
    await ui.open(tuned.url)
    await ui.field("Adapter of column 1").select_option("Blend…")
    await ui.field("Blend part 2").select_option("butler")
    await ui.field("Weight of part 1").fill("0.1")
    await ui.field("Weight of part 2").fill("0.2")
    await ui.say()
    await expect(ui.headings).to_have_text("0.3 butler")
    assert ui.sent[0]["adapter"] == {"butler": 0.3}


async def test_adapters_come_and_go_without_a_reload(ui, tuned, adapter_folder):
    await ui.open(tuned.url)
    picker = ui.field("Adapter of column 1")
    await picker.select_option("pirate")
    push(tuned, "poet", adapter_folder)
    httpx.delete(f"{tuned.url}/v1/adapters/pirate", headers=ADMIN).raise_for_status()
    await picker.focus()
    await expect(picker.locator("option")).to_have_text(
        ["Base model", "butler", "poet", "pirate (no longer served)", "Blend…"]
    )
    await ui.say()
    await expect(ui.alerts).to_contain_text("no longer has this adapter")


async def test_two_versions_of_one_adapter_answer_side_by_side(ui, tuned, tmp_path):
    AdapterSet(1, rank=2, modules=("q_proj",)).write(hub_folder(), tmp_path / "next", seed=1)
    push(tuned, "butler", tmp_path / "next")
    versions = httpx.get(f"{tuned.url}/v1/adapters/butler/versions").json()["data"]
    await ui.open(tuned.url)
    await ui.field("Adapter of column 1").select_option("butler")
    await ui.say()
    await expect(ui.replies).to_contain_text("version 2")  # chosen by the traffic
    await ui.button("Clear").click()

    await ui.button("+ Compare").click()
    await ui.field("Adapter of column 2").select_option("butler")
    await ui.field("Version of column 1").select_option("v1 · 0%")
    await ui.field("Version of column 2").select_option("v2 · 100%")
    await ui.reload()
    await ui.say()
    await expect(ui.headings).to_have_text(["butler@1", "butler@2"])
    used = {job.adapter for job in tuned.runner.jobs[1:]}
    assert used == {version["digest"] for version in versions}
    assert len(used) == 2
