"""Images among the runner's caches, preemption, speculation, cancellation and refusals."""

import asyncio
import dataclasses
import threading

import pytest
from safetensors.torch import load_file, save_file

from tests.support.adapters import read_adapter
from tests.support.multimodal import load_whole, respell, train_whole
from tests.support.runners import run
from tests.support.vision import Prompts, noise, save_vision_model
from tokenline.errors import BadRequestError, StartupError, UnavailableError, UnsupportedError

from .kit import TWO_IMAGES, checked_run, serving

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

QUESTION = "{} Say what is in this image, in a sentence that fills a page."


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """By model type: its folder, its prompts and transformers' model."""
    folders = {}

    def get(name):
        if name not in folders:
            folder = save_vision_model(tmp_path_factory.mktemp(name), name)
            folders[name] = folder, Prompts(folder), load_whole(folder)
        return folders[name]

    return get


def calls_of(owner, method, before=lambda: None):
    calls, original = [], getattr(owner, method)

    def recorded(*args, **kwargs):
        calls.append(args)
        before()
        return original(*args, **kwargs)

    setattr(owner, method, recorded)
    return calls


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
async def test_a_follow_up_reuses_the_image_and_another_image_or_salt_does_not(saved, name):
    folder, prompts, whole = saved(name)
    async with serving(folder) as runner:
        processed = calls_of(runner._image_encoder._processor, "process")
        encoded = calls_of(runner._image_encoder._tower, "encode")

        async def ask(text, seed, **options):
            result = await checked_run(runner, prompts, whole, text, [noise(seed)], **options)
            return result.steps[0].cached_tokens, len(processed), len(encoded)

        await asyncio.gather(ask(QUESTION, 0), ask(QUESTION, 0))
        assert await ask(QUESTION + " And why?", 0) == (96, 1, 1)
        assert await ask("Look: " + QUESTION, 0) == (0, 1, 1)
        assert await ask(QUESTION, 1) == (0, 2, 2)
        assert await ask(QUESTION, 0, cache_salt="other") == (0, 3, 3)


async def test_an_image_that_left_the_cache_is_encoded_again(saved):
    folder, prompts, whole = saved("qwen3_vl")
    async with serving(folder, image_cache_bytes=1000) as runner:
        encoded = calls_of(runner._image_encoder._tower, "encode")
        for _ in range(2):
            await checked_run(runner, prompts, whole, TWO_IMAGES, [noise(0), noise(1)])
        assert len(encoded) == 4


@pytest.mark.parametrize(
    ("name", "kv_cache_bytes"), [("gemma3", 300 << 10), ("qwen3_vl", 600 << 10)]
)
async def test_preempted_jobs_go_on_with_their_images(saved, name, kv_cache_bytes):
    folder, prompts, whole = saved(name)
    async with serving(folder, chunk=23, kv_cache_bytes=kv_cache_bytes) as runner:
        preempted = calls_of(runner._batcher.scheduler, "_preempt")
        await asyncio.gather(
            *(checked_run(runner, prompts, whole, "A {}", [noise(i)], 150) for i in range(5))
        )
        assert preempted


async def test_the_smallest_cache_holds_a_bidirectional_image_beside_a_window(tmp_path):
    folder = save_vision_model(tmp_path, "gemma4")
    prompts, text = Prompts(folder), "A long start. " * 8 + "{} {}?"
    page_bytes = 16 << 10  # 10 pages hold the context, 4 a window, and 3 more an image
    with pytest.raises(StartupError, match=f"TOKENLINE_KV_CACHE_BYTES to {17 * page_bytes}"):
        async with serving(folder, max_model_len=320, kv_cache_bytes=14 * page_bytes):
            pass
    async with serving(folder, max_model_len=320, kv_cache_bytes=17 * page_bytes) as runner:
        await checked_run(runner, prompts, load_whole(folder), text, [noise(0), noise(1)])


@pytest.mark.parametrize("has_draft_model", [False, True])
async def test_speculation_after_an_image_changes_nothing(saved, has_draft_model):
    folder, prompts, whole = saved("qwen3_vl")
    settings = {"speculative_tokens": 4, "draft_model": str(folder) if has_draft_model else None}
    async with serving(folder, **settings) as runner:
        repeating = {"logit_bias": {70: 100.0}}
        result = await checked_run(runner, prompts, whole, QUESTION, [noise(0)], 40, **repeating)
        assert len(result.steps) < 40
        await checked_run(runner, prompts, whole, QUESTION, [noise(1)], 40)


async def test_text_goes_on_during_an_encoding_and_a_cancelled_one_is_given_up(saved):
    folder, prompts, whole = saved("qwen3_vl")
    async with serving(folder) as runner:
        encoder, began, may_go_on = runner._image_encoder, threading.Event(), threading.Event()
        calls_of(encoder._tower, "encode", lambda: (began.set(), may_go_on.wait(60)))
        job = await prompts.job(runner, QUESTION, [noise(0)])
        reading = asyncio.create_task(run(runner, job))
        await asyncio.to_thread(began.wait, 60)
        await checked_run(runner, prompts, whole, "Only text.", [])
        reading.cancel()
        await asyncio.wait([reading])
        may_go_on.set()
        await checked_run(runner, prompts, whole, QUESTION, [noise(1)])
        assert [key.digest for key in encoder._encodings] == [noise(1).digest]

        began.clear(), may_go_on.clear()
        reading = asyncio.create_task(run(runner, job))
        await asyncio.to_thread(began.wait, 60)
    may_go_on.set()
    with pytest.raises(UnavailableError):
        await reading


async def test_bad_images_and_prompts_are_refused_and_others_go_on(saved):
    folder, prompts, whole = saved("qwen3_vl")
    async with serving(folder) as runner:
        with pytest.raises(BadRequestError, match="aspect ratio"):
            await runner.prepare_image(noise(0, 2000, 4))
        job = await prompts.job(runner, QUESTION, [noise(0)])
        with pytest.raises(BadRequestError, match="image tokens"):
            await runner.check(dataclasses.replace(job, prompt_ids=job.prompt_ids[5:]))
        await checked_run(runner, prompts, whole, QUESTION, [noise(0)])


async def test_an_adapters_tower_weights_apply_under_their_old_names_or_are_refused(
    saved, tmp_path
):
    folder, prompts, _ = saved("qwen3_vl")
    options = {"target_modules": ["qkv", "v_proj"], "use_dora": True}
    trained = train_whole(folder, tmp_path / "new", modules_to_save=["linear_fc2"], **options)
    respell(tmp_path / "new", tmp_path / "old", {"model.visual.": "visual.", "model.": "model."})
    train_whole(folder, tmp_path / "conv", modules_to_save=["patch_embed"], **options)
    old, conv = read_adapter(tmp_path / "old"), read_adapter(tmp_path / "conv")
    async with serving(folder) as runner:
        activated = dataclasses.replace(old, digest="activated", invocation_ids=[70])
        for adapter in (old, conv, activated):
            await runner.load_adapter(adapter)
        with pytest.raises(UnsupportedError, match="activated LoRA"):
            await runner.check(await prompts.job(runner, "{}", [noise(0)], adapter="activated"))
        await checked_run(runner, prompts, trained, QUESTION, [noise(0)], adapter=old.digest)
        with pytest.raises(UnsupportedError, match=r"cannot read images.*patch_embed"):
            await runner.check(await prompts.job(runner, "{}", [noise(0)], adapter=conv.digest))
        assert (await run(runner, await prompts.job(runner, "Hi", [], adapter=conv.digest))).ids


def drop_a_tower_weight(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors[next(name for name in tensors if "connector" in name)]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("damage", "settings", "reason"),
    [
        (lambda folder: None, {"max_images": 0}, "TOKENLINE_MAX_IMAGES is 0"),
        (lambda folder: (folder / "preprocessor_config.json").unlink(), {}, "image processor"),
        (drop_a_tower_weight, {}, "connector"),
    ],
)
async def test_a_model_with_no_usable_tower_still_serves_text(
    saved, tmp_path, caplog, damage, settings, reason
):
    _, prompts, whole = saved("idefics3")
    damage(save_vision_model(tmp_path, "idefics3"))
    async with serving(tmp_path, **settings) as runner:
        assert reason in runner.info.why_no_images + caplog.text
        await checked_run(runner, prompts, whole, "Only text.", [])
