"""Settings, read from `TOKENLINE_*` environment variables."""

import difflib
import logging
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    ByteSize,
    DirectoryPath,
    Field,
    FilePath,
    Json,
    SecretStr,
    TypeAdapter,
    ValidationError,
    field_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from tokenline.contract import RunnerConfig
from tokenline.errors import BadRequestError, StartupError, shown
from tokenline.pooling_contract import PoolingConfig, Task

PREFIX = "TOKENLINE_"
logger = logging.getLogger("tokenline")


def _word(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _items(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return [item.strip() for item in value.split(",") if item.strip()]


def _json(value: Any) -> Any:
    is_object = isinstance(value, str) and value.startswith("{")
    return TypeAdapter(Json[Any]).validate_python(value) if is_object else value


Word = Annotated[str, BeforeValidator(_word)]
Count = Annotated[int, Field(ge=1)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Bytes = Annotated[ByteSize, Field(ge=1)]


class Settings(BaseSettings):
    """Each description is also the help of a `tokenline serve` flag."""

    model_config = SettingsConfigDict(env_prefix=PREFIX, env_ignore_empty=True, frozen=True)

    model: str = Field(
        "HuggingFaceTB/SmolLM2-135M-Instruct", description="Hub id, folder or GGUF file."
    )
    served_model_name: str | None = Field(None, description="The name that clients use.")
    served_model_aliases: Annotated[list[str], NoDecode, BeforeValidator(_items)] = Field(
        [], description="More names for the model, split by commas."
    )
    embedding_model: str | None = Field(None, description="A model for /v1/embeddings.")
    embedding_model_name: str | None = Field(None, description="The name that clients use for it.")
    rerank_model: str | None = Field(None, description="A model for /v1/rerank.")
    rerank_model_name: str | None = Field(None, description="The name that clients use for it.")
    backend: Literal["auto", "pytorch", "vllm"] = Field(
        "auto", description="auto, pytorch (or pt) or vllm."
    )
    chat_template: FilePath | None = Field(None, description="A Jinja file to use for chats.")
    generation_config: Literal["auto", "off"] = Field(
        "auto", description="auto takes default sampling from the model's file; off does not."
    )
    trust_remote_code: bool = Field(False, description="Run code that comes with the model.")

    adapters: Annotated[dict[str, str], NoDecode] = Field(
        {}, description="name=source pairs, split by commas; a source is a folder or a hub id."
    )
    adapter_dir: DirectoryPath | None = Field(
        None, description="A folder whose subfolders are adapters, loaded on first use."
    )
    adapter_store: str | None = Field(
        None, description="A folder or object-store URL that keeps adapters' versions."
    )
    adapter_cache_bytes: Bytes = Field(ByteSize(1 << 30), description="Memory for adapters.")
    max_lora_rank: Count = Field(64, description="The highest adapter rank on vLLM.")

    dtype: Word = Field("auto", description="auto, float32, bfloat16 or float16.")
    quantization: Word = Field("auto", description="int4 or int8 on a CPU; or vLLM's names.")
    device: Word = Field("auto", description="auto, cpu, mps, cuda or cuda:N.")
    device_map: Annotated[str | dict[str, str | int] | None, NoDecode, BeforeValidator(_json)] = (
        Field(None, description="accelerate's device map: a strategy's name, or a JSON object.")
    )
    tensor_parallel_size: Count = Field(1, description="GPUs that share each layer, on vLLM.")
    pipeline_parallel_size: Count = Field(1, description="Stages of layers, on vLLM.")
    gpu_memory_utilization: float | None = Field(
        None, gt=0, le=1, description="The share of GPU memory to use."
    )
    vllm_args: Annotated[dict[str, Any], NoDecode, BeforeValidator(_json)] = Field(
        {}, description="More vLLM engine arguments, as a JSON object."
    )

    max_model_len: Count | None = Field(None, description="The context, in tokens.")
    max_num_seqs: Count = Field(256, description="Sequences that run at once.")
    kv_cache_bytes: Bytes | None = Field(None, description="Memory for the KV cache.")
    kv_cache_dtype: Word = Field("auto", description="auto, float32, bfloat16 or float16.")
    speculative_tokens: int = Field(
        0, ge=0, le=32, description="Most tokens to guess per step by prompt lookup; 0 is off."
    )
    draft_model: str | None = Field(
        None, description="A small model with the same tokenizer, which drafts tokens."
    )

    max_queue: int = Field(1024, ge=0, description="Sequences that may wait for their turn.")
    max_queue_seconds: Seconds = Field(600, description="How long a request may wait its turn.")
    max_body_bytes: Bytes = Field(ByteSize(4 << 20), description="The largest request body.")
    max_total_body_bytes: Bytes = Field(
        ByteSize(128 << 20), description="The bodies of all open requests together."
    )
    max_adapter_upload_bytes: Bytes = Field(
        ByteSize(2 << 30), description="The largest adapter that may be uploaded."
    )
    max_images: int = Field(32, ge=0, description="Images in one request; 0 serves only text.")
    image_cache_bytes: Bytes = Field(
        ByteSize(512 << 20), description="Memory for images that were processed or encoded."
    )
    max_image_bytes: Bytes = Field(
        ByteSize(24 << 20), description="The image files of one request together."
    )
    max_image_pixels: Count = Field(1 << 26, le=1 << 27, description="Pixels in one image.")
    image_hosts: Annotated[list[str], NoDecode, BeforeValidator(_items)] = Field(
        [], description="Hosts that images may be fetched from, split by commas."
    )
    max_json_depth: int = Field(
        64, ge=8, le=128, description="The deepest nesting in a body, its schemas included."
    )
    max_json_objects: Count = Field(32768, description="Objects and arrays in a body.")
    max_messages: Count = Field(4096, description="Messages in one chat.")
    max_stop_strings: Count = Field(64, description="Stop strings in one request.")
    max_stop_length: Count = Field(4096, description="Characters in all of them together.")
    max_n: Count = Field(128, description="Choices in one request.")
    max_inputs: Count = Field(2048, description="Texts to embed or to rerank in one request.")
    max_input_tokens: Count = Field(1 << 20, description="Tokens in all of them together.")
    max_logprobs: int = Field(20, ge=0, description="Alternatives for one token.")
    max_reply_logprobs: Count = Field(1 << 20, description="Logprobs that one reply may hold.")
    resume_seconds: Seconds = Field(30, description="How long a resumable stream waits for you.")
    resume_buffer_bytes: Bytes = Field(
        ByteSize(4 << 20), description="How much of a resumable stream is kept."
    )
    response_store_bytes: Bytes = Field(
        ByteSize(256 << 20), description="Memory for the stored responses of /v1/responses."
    )
    response_store_seconds: Seconds = Field(3600, description="How long a response is stored.")

    api_key: SecretStr | None = Field(None, description="The key that clients must send.")
    admin_key: SecretStr | None = Field(None, description="The key that may change adapters.")
    keys_file: FilePath | None = Field(None, description="A TOML file of tenants and their keys.")
    allowed_origins: Annotated[list[str], NoDecode, BeforeValidator(_items)] = Field(
        [], description="Other sites whose pages may call the service, split by commas."
    )

    @field_validator("backend", mode="before")
    @classmethod
    def _read_backend(cls, value: Any) -> Any:
        return "pytorch" if _word(value) == "pt" else _word(value)

    @field_validator("generation_config", mode="before")
    @classmethod
    def _read_generation_config(cls, value: Any) -> Any:
        """`vllm` is that server's word for off."""
        return "off" if _word(value) == "vllm" else _word(value)

    @field_validator("adapters", mode="before")
    @classmethod
    def _read_adapters(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        sources: dict[str, str] = {}
        for pair in _items(value):
            name, _, source = (part.strip() for part in pair.partition("="))
            if not name or not source:
                raise ValueError(f"{shown(pair)} is not name=source")
            if name in sources:
                raise ValueError(f"{shown(name)} is named twice")
            sources[name] = source
        return sources

    @field_validator("api_key", "admin_key")
    @classmethod
    def _read_key(cls, value: SecretStr | None) -> SecretStr | None:
        if value is not None and not value.get_secret_value():
            raise ValueError("the key is blank")
        return value

    @field_validator("allowed_origins")
    @classmethod
    def _read_origins(cls, value: list[str]) -> list[str]:
        origins = [origin.lower().rstrip("/") for origin in value]
        for origin in origins:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+", origin):
                raise ValueError(f"{shown(origin)} is not like https://example.com, or *")
        return origins

    @field_validator("image_hosts")
    @classmethod
    def _read_hosts(cls, value: list[str]) -> list[str]:
        hosts = [host.lower() for host in value]
        for host in hosts:
            if not re.fullmatch(r"(\*\.)?[a-z0-9_][a-z0-9_.-]*(:\d{1,5})?", host):
                examples = "example.com, *.example.com or example.com:8080"
                raise ValueError(f"{shown(host)} is not like {examples}")
        return hosts

    # Declared last, so it runs first.
    @field_validator("*", mode="before")
    @classmethod
    def _strip(cls, value: Any) -> Any:
        """An env file saved on Windows leaves a carriage return after each value."""
        return value.strip() if isinstance(value, str) else value

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model

    @property
    def model_names(self) -> list[str]:
        return list(dict.fromkeys([self.model_name, *self.served_model_aliases]))

    def check(self, setting: str, size: int, what: str, param: str | None = None) -> None:
        """Refuse a request in which `what` is over the limit of that name."""
        if size > (limit := getattr(self, setting)):
            message = f"{what} is {size}, over the limit of {limit} ({PREFIX}{setting.upper()})"
            raise BadRequestError(message, param=param, code="limit_exceeded")

    def runner_config(self, model_folder: Path, draft_folder: Path | None = None) -> RunnerConfig:
        shared = self.model_dump(include=set(RunnerConfig.__dataclass_fields__))
        shared["model"] = str(model_folder)
        shared["draft_model"] = str(draft_folder) if draft_folder else None
        shared["quantization"] = (
            None if self.quantization in ("auto", "none") else self.quantization
        )
        has_adapters = self.adapters or self.adapter_dir or self.adapter_store
        may_get_adapters = self.admin_key or self.keys_file
        return RunnerConfig(**shared, uses_adapters=bool(has_adapters or may_get_adapters))

    def pooling_config(self, model_folder: Path, task: Task) -> PoolingConfig:
        shared = self.model_dump(include={"dtype", "device", "trust_remote_code"})
        return PoolingConfig(model=str(model_folder), task=task, **shared)


def read_settings(**overrides: Any) -> Settings:
    """Read the environment, or raise a `StartupError` that names the first bad value."""
    try:
        return Settings(**overrides)
    except ValidationError as error:
        problem = error.errors()[0]
        name = PREFIX + str(problem["loc"][0]).upper()
        reason = problem["msg"].removeprefix("Value error, ")
        value = "" if name.endswith("_KEY") else f"={shown(problem['input'])}"
        raise StartupError(f"{name}{value}: {reason}") from None


def warn_of_unknown_variables() -> None:
    known = [PREFIX + name.upper() for name in Settings.model_fields]
    known.append(f"{PREFIX}ENDPOINT")  # for the commands that call a server
    for name in os.environ:
        if name.upper().startswith(PREFIX) and name.upper() not in known:
            close = difflib.get_close_matches(name.upper(), known, n=1, cutoff=0.85)
            hint = f" Did you mean {close[0]}?" if close else ""
            logger.warning("%s is not a setting, and is ignored.%s", name, hint)
