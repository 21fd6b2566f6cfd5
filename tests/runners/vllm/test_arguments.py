"""Settings reach vLLM, or stop the start with one line. None of these starts an engine."""

import os

import psutil
import pytest
import torch
import transformers

from tests.support import models
from tokenline.errors import StartupError

pytestmark = pytest.mark.vllm


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    """A copy without the defaults that earlier runners have set."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("VLLM_", "DO_NOT_TRACK"))}
    monkeypatch.setattr(os, "environ", kept)
    return kept


def vllm_config(config):
    from runners.vllm.arguments import engine_config, make_plan

    return engine_config(make_plan(config))


async def refusal(config):
    from runners.vllm import VllmRunner

    with pytest.raises(StartupError) as error:
        await VllmRunner(config).start()
    assert "\n" not in str(error.value)
    return str(error.value)


def test_settings_and_extra_arguments_reach_the_engines_config(tiny_kit):
    extra = {"block-size": 64, "structured_outputs_config": {"disable_any_whitespace": True}}
    settings = {"dtype": "bfloat16", "pipeline_parallel_size": 2, "gpu_memory_utilization": 0.3}
    config = vllm_config(tiny_kit.config(**settings, max_lora_rank=20, vllm_args=extra))
    assert config.model_config.dtype == torch.bfloat16
    assert config.parallel_config.pipeline_parallel_size == 2
    assert config.cache_config.gpu_memory_utilization == 0.3
    assert config.cache_config.kv_cache_memory_bytes == 16 << 20
    assert config.cache_config.block_size == 64
    assert config.lora_config.max_lora_rank == 32
    assert config.structured_outputs_config.backend == "guidance"
    assert config.structured_outputs_config.disable_any_whitespace


@pytest.mark.parametrize(("asked", "given"), [("fp8", "fp8"), ("float32", "auto")])
def test_the_kv_caches_dtype_is_passed_on(tiny_kit, asked, given):
    config = vllm_config(
        tiny_kit.config(dtype="float32", kv_cache_dtype=asked, uses_adapters=False)
    )
    assert config.cache_config.cache_dtype == given


def test_what_will_not_fit_is_named_before_an_engine_starts(tiny_kit, monkeypatch, caplog):
    from runners.vllm import sizing
    from runners.vllm.arguments import engine_config, make_plan

    config = tiny_kit.config(max_lora_rank=512)
    plan = make_plan(config)
    known = config, engine_config(plan), plan.linear_shapes.values()
    weights, slots, _ = sizing.estimate(*known)
    count = models.load_reference(tiny_kit.folder).num_parameters()
    assert weights.size_bytes == pytest.approx(4 * count, rel=0.05)
    sizing.warn_of_shortfall(*known)
    assert "no room" not in caplog.text
    monkeypatch.setattr(sizing, "spare_ram", lambda: weights.size_bytes + slots.size_bytes // 2)
    sizing.warn_of_shortfall(*known)
    assert "no room for adapter slots" in caplog.text
    assert "lower TOKENLINE_MAX_LORA_RANK" in caplog.text


def test_on_a_cpu_it_needs_no_settings(tiny_kit, environment):
    config = vllm_config(tiny_kit.config(dtype="auto", kv_cache_bytes=None, uses_adapters=False))
    assert config.model_config.dtype == torch.float32
    assert 0 < config.cache_config.kv_cache_memory_bytes <= 4 << 30
    assert config.lora_config is None
    assert environment["VLLM_NO_USAGE_STATS"] == "1"
    assert environment["VLLM_HOST_IP"] == "127.0.0.1"
    assert environment["VLLM_USE_FLASHINFER_SAMPLER"] == "0"


def test_on_a_cpu_the_kv_cache_is_sized_within_the_containers_limit(tiny_kit, monkeypatch):
    limit = psutil.Process().memory_info().rss + (1 << 30)
    monkeypatch.setattr("runners.quotas._limits", lambda *_, **__: [[limit]])
    config = vllm_config(tiny_kit.config(kv_cache_bytes=None, uses_adapters=False))
    assert 0 < config.cache_config.kv_cache_memory_bytes < 1 << 29


async def test_gated_deltanet_in_float32_is_refused_before_it_kills_the_engine(tiny_kit, tmp_path):
    transformers.Qwen3NextConfig().save_pretrained(tmp_path)
    assert "only in bfloat16" in await refusal(tiny_kit.config(model=str(tmp_path)))


async def test_an_embedding_model_is_named(tiny_kit, tmp_path):
    transformers.BertConfig(architectures=["BertModel"]).save_pretrained(tmp_path)
    assert "an embedding model" in await refusal(tiny_kit.config(model=str(tmp_path)))


def test_the_operators_environment_stands(tiny_kit, environment):
    environment["VLLM_CPU_OMP_THREADS_BIND"] = "0"
    config = vllm_config(tiny_kit.config())
    assert environment["VLLM_CPU_OMP_THREADS_BIND"] == "0"
    assert config.parallel_config.distributed_executor_backend == "mp"


def test_no_two_engines_draw_the_same_samples(tiny_kit):
    config = tiny_kit.config(uses_adapters=False)
    assert vllm_config(config).model_config.seed != vllm_config(config).model_config.seed


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"device_map": "auto"}, "TOKENLINE_DEVICE_MAP"),
        ({"speculative_tokens": 4}, "TOKENLINE_SPECULATIVE_TOKENS"),
        ({"draft_model": "/draft"}, "TOKENLINE_DRAFT_MODEL needs the pytorch backend"),
        ({"quantization": "int4"}, "TOKENLINE_QUANTIZATION=int4 needs the pytorch backend"),
        ({"kv_cache_dtype": "float16"}, "TOKENLINE_KV_CACHE_DTYPE=float16"),
        ({"kv_cache_dtype": "int3"}, "cache_dtype"),
        ({"device": "cuda:1"}, "TOKENLINE_DEVICE"),
        ({"max_lora_rank": 513}, "TOKENLINE_MAX_LORA_RANK"),
        ({"quantization": "int8"}, "quantization method: int8"),
        ({"dtype": "float7"}, "dtype"),
        ({"max_model_len": 100_000}, "max_model_len"),
        ({"tensor_parallel_size": 3}, "tensor parallel size"),
        ({"pipeline_parallel_size": 2, "vllm_args": {"nnodes": 2, "node_rank": 1}}, "node_rank"),
        ({"vllm_args": {"no_such_thing": 1}}, "no_such_thing"),
        ({"vllm_args": {"logprobs_mode": "processed_logprobs"}}, "logprobs_mode"),
        ({"vllm_args": {"structured_outputs_config": {"backend": "x"}}}, "backend"),
    ],
    ids=str,
)
async def test_a_setting_that_vllm_cannot_honour_is_named(tiny_kit, settings, cause):
    assert cause in await refusal(tiny_kit.config(**settings))


async def test_an_encoder_decoder_model_is_refused(tiny_kit, tmp_path):
    transformers.T5Config().save_pretrained(tmp_path)
    assert "encoder-decoder" in await refusal(tiny_kit.config(model=str(tmp_path)))


async def test_an_architecture_that_vllm_lacks_is_named(tiny_kit, tmp_path):
    transformers.LlamaConfig(architectures=["OddForCausalLM"]).save_pretrained(tmp_path)
    message = await refusal(tiny_kit.config(model=str(tmp_path), vllm_args={"model_impl": "vllm"}))
    assert "OddForCausalLM" in message
    assert len(message) < 200


async def test_a_model_without_lora_in_vllm_is_served_and_its_adapters_refused(tiny_kit, tmp_path):
    from runners.vllm.arguments import make_plan

    folder = models.save_tiny_model(tmp_path, "gpt2")
    plan = make_plan(tiny_kit.config(model=str(folder)))
    assert plan.why_no_lora == "vLLM has no LoRA for GPT2LMHeadModel"
    assert "enable_lora" not in plan.arguments
