"""What the engine, the runners and the adapter registry share. Nothing here imports torch.

A runner takes a `Job` (one choice, as ids) and yields `Step`s. It never sees text.
"""

from collections.abc import AsyncGenerator, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol

from tokenline.errors import AdapterError, shown

if TYPE_CHECKING:
    import PIL.Image
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How to pick each token. Values are in range by the time a runner sees them.

    Order: grammar mask, `logit_bias`, `min_tokens`, penalties, temperature, `min_p`, `top_k`,
    `top_p`. The repetition penalty counts the prompt and the output; the other two, the output.
    """

    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 is off
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_tokens: int = 0  # end ids cannot be picked before this many tokens
    seed: int | None = None  # fits a signed 64-bit integer
    logprobs: int | None = None  # how many alternatives; taken from the model's raw logits
    prompt_logprobs: int | None = None  # the same, for the prompt's tokens


class Vocabulary(Protocol):
    """The bytes behind each id: all that a grammar needs to know of a tokenizer."""

    @property
    def pieces(self) -> Sequence[bytes]:
        """By id. A special token's piece is its spelling; an unused id's is empty."""

    @property
    def special_ids(self) -> Collection[int]: ...


@dataclass(frozen=True)
class Grammar:
    """The rule that a job's output must follow.

    The output must match `lark`, and then be an end id, unless `lark` itself ends with one.
    It has been compiled once in a sandbox, so a runner can compile it without risk.
    """

    lark: str  # in llguidance's dialect of Lark; it may name special tokens, as `<[id]>`
    vocabulary: Vocabulary  # long-lived, so a runner may cache on its identity
    json_schema: str | None = None  # the same rule as a schema, if the output is one JSON value
    param: str = "response_format"  # the request's field, for errors
    compile_seconds: float = 0.0  # the CPU time that it took there
    mask_seconds: float = 0.0  # the same for one token's mask, in the slowest part that was tried


@dataclass(frozen=True)
class Image:
    """An image of a request. Caches know it by the `digest` of its content."""

    digest: str  # SHA-256 of the file, in hex
    # Returns upright RGB pixels, or raises `BadRequestError`. It blocks, so runners call it on a
    # thread, and only when their caches lack the image.
    decode: Callable[[], "PIL.Image.Image"]


@dataclass(frozen=True, kw_only=True)
class PreparedImage:
    """An image, and how the model's processor writes it into a prompt.

    The text layer replaces `placeholder` with `markup` before it encodes the prompt, since markup
    may begin or end with plain text that merges with its neighbours.
    """

    image: Image
    placeholder: str  # what the chat template writes for an image, such as `<image>`
    markup: str  # special tokens and line breaks; it has the token `token_id` `num_tokens` times
    token_id: int  # each one in a prompt stands for the next of the images' embeddings
    num_tokens: int


@dataclass(frozen=True, kw_only=True)
class Job:
    """One choice of one request. Its ids are in the vocabulary, and it fits the context."""

    prompt_ids: Sequence[int]  # never empty
    max_tokens: int  # 0 only reads the prompt, for its logprobs
    sampling: Sampling = Sampling()
    end_ids: frozenset[int] = frozenset()  # all of them: a runner adds none of its own
    adapter: str | None = None  # the digest of an adapter that stays loaded until the job ends
    grammar: Grammar | None = None
    # What a job that was stopped had written. It goes on as if it had just picked these ids: they
    # count for `max_tokens`, `min_tokens`, penalties and the grammar, and are not yielded again.
    output_ids: Sequence[int] = ()
    # In the prompt's order. With any, `prompt_ids` has their `token_id` for their embeddings only.
    images: Sequence[PreparedImage] = ()
    cache_salt: str = ""  # jobs with different salts share no cached prefix, and no cached image
    caller: str = ""  # callers share the runner's time in proportion to their `weight`
    weight: float = 1.0


@dataclass(frozen=True, slots=True)
class Logprobs:
    """One token's log probability, and the likeliest tokens at its place, best first."""

    logprob: float
    top: Sequence[tuple[int, float]] = ()


@dataclass(frozen=True, slots=True)
class Step:
    """New ids of a job. The last step, and no other, has a finish reason."""

    token_ids: Sequence[int]  # an end id is included; empty only when `max_tokens` is 0
    finish_reason: Literal["stop", "length"] | None = None
    logprobs: Sequence[Logprobs] | None = None  # one per id
    cached_tokens: int = 0  # first step only: prompt tokens that came from the prefix cache
    prompt_logprobs: Sequence[Logprobs | None] | None = None  # first step only; [0] is None


@dataclass(frozen=True, slots=True)
class Lora:
    """One module's update: `output += x @ a.T @ b.T + bias`. The scale is in `b` and `bias`.

    For a stack of experts, `a` and `b` have a first dimension more, with a pair for each expert.
    """

    a: "Tensor"  # [rank, in_features]; for an embedding, [rank, vocab], and x is one-hot
    b: "Tensor"  # [out_features, rank]
    bias: "Tensor | None" = None  # [out_features]
    magnitude: "Tensor | None" = None  # DoRA: [out_features], the norm of each updated row
    is_embedding: bool = False

    @property
    def rank(self) -> int:
        return self.a.shape[-2]

    @property
    def is_stacked(self) -> bool:
        return self.a.ndim == 3


@dataclass(frozen=True, slots=True)
class TokenRows:
    """Trained rows that stand in for those of an embedding, and of a head that is tied to it."""

    token_ids: Sequence[int]
    rows: "Tensor"  # [len(token_ids), hidden]


@dataclass(frozen=True, kw_only=True)
class Adapter:
    """A LoRA adapter, free of peft's config. Caches know it by the `digest` of its content.

    Names are the base model's, as in `model.layers.0.self_attn.q_proj`. Tensors are finite,
    contiguous float32 on the CPU, and may be kept but not changed.
    """

    digest: str
    loras: Mapping[str, Lora]  # by module; for experts by parameter, as `experts.down_proj`
    # By parameter: trained biases, `modules_to_save`, and saved embeddings, which have more rows
    # than the base model's if the adapter adds tokens.
    parameters: Mapping[str, "Tensor"] = field(default_factory=dict)
    token_rows: Mapping[str, TokenRows] = field(default_factory=dict)  # by module
    untied: frozenset[str] = frozenset()  # modules whose parameters no tied module shares
    is_target: Callable[[str], bool] = lambda module: False  # the config says it has a `Lora`
    # Activated LoRA: it applies only from the last place where the prompt has these ids.
    invocation_ids: Sequence[int] = ()

    @property
    def rank(self) -> int:
        return max((lora.rank for lora in self.loras.values()), default=0)

    @property
    def has_stacks(self) -> bool:
        """Whether it has LoRA on fused experts, by peft's `target_parameters`."""
        return any(lora.is_stacked for lora in self.loras.values())

    @property
    def extras(self) -> str | None:
        """In words, what it holds besides plain LoRA on linear layers; None if nothing."""
        loras = self.loras.values()
        kinds = {
            "DoRA": any(lora.magnitude is not None for lora in loras),
            "activated LoRA (alora_invocation_tokens)": self.invocation_ids,
            "lora_bias": any(lora.bias is not None for lora in loras),
            "LoRA on an embedding": any(lora.is_embedding for lora in loras),
            "trainable tokens": self.token_rows,
            "replaced weights (modules_to_save, bias or saved embeddings)": self.parameters,
        }
        return " and ".join(kind for kind, is_there in kinds.items() if is_there) or None

    def check_fit(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Raise `AdapterError` unless `loras` suits these layers: {module: (..., out, in)}."""
        for module, lora in self.loras.items():
            if module not in shapes and lora.is_stacked:
                raise AdapterError(f"its tensors for {shown(module, 160)} match no experts")
            if module not in shapes:
                raise AdapterError(
                    f"its tensors for {shown(module, 160)} match no linear or embedding layer "
                    "of the base model"
                )
            shape = (*lora.b.shape[:-1], lora.a.shape[-1])
            if shape != shapes[module]:
                raise AdapterError(
                    f"it was made for another base model: its {module} has the shape {shape}, "
                    f"and this model's has {shapes[module]}"
                )
        for module in shapes:
            if module not in self.loras and self.is_target(module):
                raise AdapterError(
                    f"its config targets {module}, but its weights have no tensors for it"
                )


@dataclass(frozen=True, kw_only=True)
class LoadedAdapter:
    """What a runner reports of an adapter that it has taken."""

    size_bytes: int
    vocab_size: int  # more than the base model's if the adapter adds tokens


@dataclass(frozen=True, kw_only=True)
class RunnerConfig:
    """The settings that concern a runner. It refuses, by name, one that it cannot honour."""

    model: str  # a folder on this machine
    dtype: str = "auto"
    quantization: str | None = None
    device: str = "auto"
    device_map: str | Mapping[str, str | int] | None = None
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    gpu_memory_utilization: float | None = None
    max_model_len: int | None = None
    max_num_seqs: int = 256
    kv_cache_bytes: int | None = None
    kv_cache_dtype: str = "auto"
    speculative_tokens: int = 0  # the most tokens drafted in one step
    draft_model: str | None = None  # a folder, like `model`
    trust_remote_code: bool = False
    uses_adapters: bool = True  # false when none can ever be loaded
    adapter_cache_bytes: int = 0  # the most that loaded adapters take
    max_images: int = 32  # in one job; with 0, the vision tower is not loaded
    image_cache_bytes: int = 512 << 20
    max_lora_rank: int = 64  # vLLM only
    vllm_args: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """The sizes of a loaded model, and what its runner can do with it."""

    # Prompt and output together; for an encoder-decoder model, each of the two.
    context_length: int
    vocab_size: int
    is_encoder_decoder: bool = False
    runs_blends: bool = True
    runs_lark: bool = True  # if not, a grammar needs its `json_schema`
    # If not, a job with `output_ids` starts its seed, penalties and grammar afresh.
    continues_exactly: bool = True
    adapters_per_batch: int | None = None  # None is any number
    why_no_images: str | None = "this model reads only text"  # None if it reads images


@dataclass(frozen=True, kw_only=True)
class RunnerStatus:
    """A runner's health and load, for probes, metrics and admission."""

    ready: bool  # it takes jobs now
    alive: bool  # it is ready, or may become so without a restart of the service
    running: int = 0
    waiting: int = 0
    kv_usage: float = 0.0  # the share of KV pages that jobs hold


class AdapterHost(Protocol):
    """What the adapter registry needs of a runner."""

    async def load_adapter(self, adapter: Adapter) -> LoadedAdapter:
        """Make `adapter.digest` usable, or raise `AdapterError`. Running jobs do not stall."""

    async def unload_adapter(self, digest: str) -> None:
        """Forget an adapter that no job uses."""


class Runner(AdapterHost, Protocol):
    """Runs a language model: it takes jobs as token ids, and yields the ids that follow.

    All methods are called on one event loop, and none of them blocks it.
    """

    async def start(self) -> ModelInfo:
        """Load the model, or raise `StartupError`."""

    async def stop(self) -> None:
        """End open jobs with `UnavailableError`, and release threads and processes."""

    def status(self) -> RunnerStatus: ...

    async def prepare_image(self, image: Image, cache_salt: str = "") -> PreparedImage:
        """Run the model's processor on an image, or raise `BadRequestError`.

        It is quick for an image that was seen under this salt. The vision tower runs in `generate`.
        """

    async def check(self, job: Job) -> None:
        """Raise `BadRequestError`, naming the field, for a job that cannot be run as asked."""

    def generate(self, job: Job) -> AsyncGenerator[Step, None]:
        """Run a checked job. Closing the generator cancels it; a failure is a `TokenlineError`."""
