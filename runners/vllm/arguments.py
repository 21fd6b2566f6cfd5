"""From our settings to vLLM's engine arguments and environment. Everything here blocks."""

import copy
import dataclasses
import os
import secrets
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

import pydantic
import torch
import transformers
from transformers.pytorch_utils import Conv1D
from vllm.config.lora import MaxLoRARanks
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.models import supports_lora
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext

from tokenline.contract import RunnerConfig
from tokenline.errors import StartupError, first_line, shown

from ..images import why_no_images
from ..naming import Naming
from ..networks import auto_class, why_no_text
from ..quotas import spare_ram
from .images import why_vllm_reads_no_images
from .worker import WorkerExtension

ADAPTERS_PER_BATCH = 8
MAX_CPU_KV_BYTES = 4 << 30

# VllmEngine arguments that the runner's promises rest on.
RESERVED = ("model", "logprobs_mode", "enable_lora", "max_lora_rank", "worker_extension_cls")


@dataclass(frozen=True)
class LaunchPlan:
    """What every engine of one runner is started with."""

    arguments: Mapping[str, Any]
    max_lora_rank: int
    linear_shapes: Mapping[str, tuple[int, int]]  # by transformers' name: (out, in)
    why_no_lora: str | None
    why_no_images: str | None
    naming: Naming | None = None  # there whenever LoRA is on


def make_plan(config: RunnerConfig) -> LaunchPlan:
    """Read the model's config, and settle the engine's arguments and its environment."""
    _refuse_what_vllm_lacks(config)
    no_images = why_no_images(config)
    arguments = _arguments(config, reads_images=not no_images)
    _set_environment(arguments)
    model = AsyncEngineArgs(**copy.deepcopy(arguments)).create_model_config()
    if not no_images and (no_images := why_vllm_reads_no_images(model)):
        arguments = _arguments(config, reads_images=False)
    if model.runner_type != "generate":
        raise StartupError(f"TOKENLINE_MODEL cannot be served: {why_no_text(model.hf_config)}")
    arguments["kv_cache_dtype"] = _kv_cache_dtype(arguments["kv_cache_dtype"], model.dtype)
    if why_no_lora := _why_no_lora(config, model):
        return LaunchPlan(arguments, config.max_lora_rank, {}, why_no_lora, no_images)
    try:
        network = _empty_network(config)
        naming = Naming.of(network)
    except Exception as error:  # vLLM runs some models that transformers cannot build
        why_no_lora = f"transformers cannot name this model's layers: {first_line(error)}"
        return LaunchPlan(arguments, config.max_lora_rank, {}, why_no_lora, no_images)
    shapes, head = _linear_shapes(network, naming)
    arguments = _lora_arguments(config, [name for name in shapes if name != head]) | arguments
    return LaunchPlan(arguments, config.max_lora_rank, shapes, None, no_images, naming)


def engine_config(plan: LaunchPlan, context_length: int | None = None) -> Any:
    """vLLM's config for one engine. A restarted one must keep the first's `context_length`."""
    # With vLLM's fixed default, every replica and every restart would draw the same samples.
    arguments = {"seed": secrets.randbits(31), **copy.deepcopy(plan.arguments)}
    if context_length:
        arguments["max_model_len"] = context_length
    # This context gives the batch sizes of vLLM's own server.
    return AsyncEngineArgs(**arguments).create_engine_config(UsageContext.OPENAI_API_SERVER)


def startup_error(error: Exception) -> StartupError:
    """One line on why vLLM refused its arguments or the model."""
    reason = first_line(error)
    if isinstance(error, pydantic.ValidationError):
        problem = error.errors()[0]
        message = problem["msg"].removeprefix("Value error, ")
        reason = ": ".join([*map(str, problem["loc"][:1]), message.splitlines()[0]])
    reason = reason.partition(" Supported architectures")[0]  # a list of hundreds
    return StartupError(f"vLLM cannot start: {reason}")


def _refuse_what_vllm_lacks(config: RunnerConfig) -> None:
    if config.device_map is not None:
        raise StartupError(
            "TOKENLINE_DEVICE_MAP needs the pytorch backend; "
            "vLLM spreads a model by TOKENLINE_TENSOR_PARALLEL_SIZE"
        )
    if config.speculative_tokens:
        raise StartupError(
            "TOKENLINE_SPECULATIVE_TOKENS needs the pytorch backend; vLLM's speculation changes "
            "seeded samples, and is set by speculative_config in TOKENLINE_VLLM_ARGS"
        )
    if config.draft_model:
        raise StartupError(
            "TOKENLINE_DRAFT_MODEL needs the pytorch backend; "
            "vLLM's speculation is set by speculative_config in TOKENLINE_VLLM_ARGS"
        )
    if config.quantization == "int4":
        raise StartupError(
            "TOKENLINE_QUANTIZATION=int4 needs the pytorch backend; "
            "for 4 bits on vLLM, serve an AWQ or GPTQ checkpoint"
        )
    kind, colon, index = config.device.partition(":")
    if kind not in ("auto", current_platform.device_type) or (colon and not index.isdecimal()):
        raise StartupError(
            f"TOKENLINE_DEVICE={shown(config.device)}: this vLLM runs on "
            f"{current_platform.device_type or 'no device of this machine'}"
        )
    if transformers.PreTrainedConfig.get_config_dict(config.model)[0].get("is_encoder_decoder"):
        raise StartupError("TOKENLINE_MODEL is an encoder-decoder, which needs the pytorch backend")


def _arguments(config: RunnerConfig, *, reads_images: bool) -> dict[str, Any]:
    index = config.device.partition(":")[2]
    arguments: dict[str, Any] = {
        "model": config.model,
        "dtype": config.dtype,
        "quantization": config.quantization,
        "device_ids": [int(index)] if index else None,
        "tensor_parallel_size": config.tensor_parallel_size,
        "pipeline_parallel_size": config.pipeline_parallel_size,
        "gpu_memory_utilization": config.gpu_memory_utilization,
        "max_model_len": config.max_model_len or -1,  # the longest that the KV cache holds
        "max_num_seqs": config.max_num_seqs,
        "kv_cache_memory_bytes": config.kv_cache_bytes and int(config.kv_cache_bytes),
        "kv_cache_dtype": config.kv_cache_dtype,
        "trust_remote_code": config.trust_remote_code,
        "language_model_only": not reads_images,  # then no memory goes to towers
        # The default, xgrammar, passes over some keywords that it cannot enforce.
        "structured_outputs_config": {"backend": "guidance"},
        "worker_extension_cls": f"{WorkerExtension.__module__}.{WorkerExtension.__name__}",
    }
    if reads_images:
        arguments["limit_mm_per_prompt"] = {"image": config.max_images, "video": 0, "audio": 0}
        arguments["mm_processor_cache_gb"] = 0  # `ImageInputs` has a cache in its place
    if current_platform.is_cpu():
        arguments["enforce_eager"] = True  # compiling takes minutes and a C++ compiler
        arguments["dtype"] = _cpu_dtype(config)
        if not config.kv_cache_bytes and not config.gpu_memory_utilization:
            spare = spare_ram() // 4  # vLLM would take nearly all of it
            arguments["kv_cache_memory_bytes"] = min(spare, MAX_CPU_KV_BYTES)
    arguments = {name: value for name, value in arguments.items() if value is not None}

    types: dict[str, Any] = {f.name: f.type for f in dataclasses.fields(AsyncEngineArgs)}
    for key, value in config.vllm_args.items():
        name = key.lstrip("-").replace("-", "_")
        if name not in types:
            raise StartupError(f"TOKENLINE_VLLM_ARGS: vLLM has no engine argument {shown(key)}")
        if name in RESERVED:
            raise StartupError(f"TOKENLINE_VLLM_ARGS: {name} is set by tokenline")
        if isinstance(value, dict) and name in arguments and isinstance(arguments[name], dict):
            value = arguments[name] | value
        arguments[name] = value
    for name, value in arguments.items():
        if isinstance(value, dict) and dataclasses.is_dataclass(types[name]):
            arguments[name] = types[name](**value)
    return arguments


def _cpu_dtype(config: RunnerConfig) -> str:
    fields = transformers.PreTrainedConfig.get_config_dict(config.model)[0]
    if "linear_num_value_heads" not in (fields.get("text_config") or fields):
        return "float32" if config.dtype == "auto" else config.dtype  # most CPUs emulate 16 bits
    if config.dtype not in ("auto", "bfloat16"):  # or the first request would kill the engine
        raise StartupError(
            f"TOKENLINE_DTYPE={shown(config.dtype)}: on a CPU, vLLM runs this model's "
            "Gated DeltaNet layers only in bfloat16"
        )
    return "bfloat16"


def _kv_cache_dtype(asked: str, model_dtype: torch.dtype) -> str:
    """vLLM calls the model's own dtype auto, and has no other name for float32."""
    own = str(model_dtype).removeprefix("torch.")
    if asked == own:
        return "auto"
    if asked == "float32" or (current_platform.is_cpu() and asked in ("float16", "bfloat16")):
        raise StartupError(
            f"TOKENLINE_KV_CACHE_DTYPE={asked}: here vLLM takes the model's {own}, or fp8"
        )
    return asked


def _set_environment(arguments: Mapping[str, Any]) -> None:
    """The engine's processes inherit it. The operator's own values stand."""
    # A fork would copy this process's locks, and hold the reaper's pipe open.
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
    defaults = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
    # FlashInfer builds its sampler with nvcc, which vLLM 0.32 does not look for and images lack.
    defaults["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
    if current_platform.is_cpu():
        # Binding sets cores aside, and wants a NUMA node for each worker.
        if os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind") == "nobind":
            defaults["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # a lone worker needs no process
        if arguments["enforce_eager"]:
            defaults["TORCH_COMPILE_DISABLE"] = "1"  # or the first logprob calls a compiler
        uses_ray = arguments.get("distributed_executor_backend") == "ray"
        if not uses_ray and arguments.get("nnodes", 1) == 1:
            defaults["VLLM_HOST_IP"] = "127.0.0.1"
            defaults["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


def _why_no_lora(config: RunnerConfig, model: Any) -> str | None:
    if not config.uses_adapters:
        return "the runner was started without adapters"
    model_class, name = model.registry.resolve_model_cls(model.architectures, model_config=model)
    if not supports_lora(model_class):
        return f"vLLM has no LoRA for {name}"
    if model.dtype == torch.float32 and not current_platform.is_cpu():
        return "vLLM's LoRA on a GPU needs TOKENLINE_DTYPE to be float16 or bfloat16"
    return None


def _empty_network(config: RunnerConfig) -> Any:
    """The model as peft saw it. vLLM maps the names of the whole model, towers and all."""
    trust = {"trust_remote_code": config.trust_remote_code}
    architecture = transformers.AutoConfig.from_pretrained(config.model, **trust)
    with torch.device("meta"):
        return auto_class(architecture, whole=True).from_config(architecture, **trust)


def _linear_shapes(network: Any, naming: Naming) -> tuple[dict[str, tuple[int, int]], str | None]:
    """The text layers, before vLLM merges and shards them; and which is the head."""
    shapes, head = {}, None
    for name, module in network.named_modules():
        if isinstance(module, torch.nn.Linear):
            shapes[name] = (module.out_features, module.in_features)
        elif isinstance(module, Conv1D):
            shapes[name] = (module.nf, module.nx)
        if module is network.get_output_embeddings():
            head = name
    return {name: shape for name, shape in shapes.items() if naming.is_for_text(name)}, head


def _lora_arguments(config: RunnerConfig, layers: list[str]) -> dict[str, Any]:
    ranks = get_args(MaxLoRARanks)
    if config.max_lora_rank > max(ranks):
        raise StartupError(
            f"TOKENLINE_MAX_LORA_RANK={config.max_lora_rank}: vLLM takes at most {max(ranks)}"
        )
    return {
        "enable_lora": True,
        "max_lora_rank": min(rank for rank in ranks if rank >= config.max_lora_rank),
        "max_loras": ADAPTERS_PER_BATCH + current_platform.is_cpu(),  # one for the blank adapter
        "max_cpu_loras": 1 << 20,  # the registry evicts, by bytes
        # With LoRA on the head, vLLM cannot compute prompt logprobs.
        "lora_target_modules": sorted({name.rpartition(".")[2] for name in layers}),
    }
