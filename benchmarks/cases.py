"""Every measurement by name: the main cases, and then those of other models and features."""

from dataclasses import replace

from benchmarks.assets import ALL_LINEAR, AdapterSet
from benchmarks.batch_jobs import BATCH_JOB_CASES
from benchmarks.chats import RepeatText
from benchmarks.comparisons import Case, Entry, solo_case, with_baseline
from benchmarks.embeddings import EMBEDDING_CASES
from benchmarks.main_cases import (
    BATCH,
    EIGHT_ADAPTERS,
    MAIN_CASES,
    MODEL_1_7B,
    MODEL_135M,
    PEERS,
    SINGLE,
    VLLM_FLAGS,
    VLLM_SIZES,
    tokenline_setup,
)
from benchmarks.random_models import GEMMA3, QWEN3_5, QWEN3_MOE
from benchmarks.results import Target
from benchmarks.setups import (
    LlamaCpp,
    Tokenline,
    TokenlineOnVllm,
    TokenlineWithAdmin,
    TokenlineWithSmallCache,
    Transformers,
    Vllm,
)
from benchmarks.workloads import (
    AdapterLoad,
    LongPrompt,
    OneAdapter,
    SecondTurn,
    Workload,
    Zipf,
)

MODEL_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
THOUSAND_ADAPTERS = AdapterSet(1000, rank=8, modules=("q_proj", "v_proj"))
LORA = AdapterSet(1, rank=8, modules=ALL_LINEAR)
DORA = replace(LORA, use_dora=True)

ADAPTERS = replace(BATCH, adapters=EIGHT_ADAPTERS.count)
PREFIX = Workload(clients=8, prompt_tokens=32, output_tokens=32, shared_tokens=1024)
LONG_SINGLE = Workload(clients=1, prompt_tokens=1920)
LONG_BATCH = Workload(clients=4, prompt_tokens=1920)
# For models near 1B, on which transformers makes a few tokens a second.
SHORT_SINGLE = Workload(clients=1, prompt_tokens=64, output_tokens=64)
SHORT_BATCH = Workload(clients=16, prompt_tokens=32, output_tokens=32)

# The fastest flags for each workload; docs/performance.md says what was tried.
LLAMA_FLAGS = {
    SINGLE: "-np 1 -c 2304 -fa on --cache-ram 0",
    BATCH: "-np 16 -c 8192 -fa on --cache-ram 0",
    ADAPTERS: "-np 16 -c 8192 -fa on --cache-ram 0",
    PREFIX: "-np 8 -c 10240 -fa off --cache-ram 0",
    LONG_SINGLE: "-np 1 -c 2304 -fa on --cache-ram 0",
    LONG_BATCH: "-np 4 -c 9216 -fa on --cache-ram 0",
}
# The same engine arguments twice: as vLLM's flags, and as ours. On a CPU our runner is eager.
EAGER_VLLM_FLAGS = f"{VLLM_FLAGS} --enforce-eager"
ON_VLLM_FLAGS = f"--dtype float32 {VLLM_SIZES} --kv-cache-bytes {1 << 30}"


def against_peers(model: str, workload: Workload, bound: float) -> Case:
    """tokenline must reach `bound` times the faster of llama.cpp and vLLM."""
    adapters = EIGHT_ADAPTERS if workload.adapters else None
    entries = [
        Entry("tokenline", tokenline_setup(model), workload),
        Entry("llama.cpp", LlamaCpp(model, LLAMA_FLAGS[workload], adapters), workload),
        Entry("vLLM", Vllm(model, VLLM_FLAGS, adapters), workload),
    ]
    case = Case(entries, [Target(bound=bound, over=PEERS)])
    if adapters:
        return with_baseline(
            case, Entry("tokenline, base model", tokenline_setup(model), BATCH), 0.8
        )
    return case


def against_q8(workload: Workload, bound: float) -> Case:
    llama = LlamaCpp(MODEL_135M, LLAMA_FLAGS[workload], gguf="Q8_0")
    case = solo_case("tokenline int8", tokenline_setup(MODEL_135M, "--quantization int8"), workload)
    return with_baseline(case, Entry("llama.cpp Q8_0", llama, workload), bound)


def against_transformers(model: str, workload: Workload) -> Case:
    """tokenline must reach twice transformers, in the faster of float32 and bfloat16."""
    entries = [Entry("tokenline", Tokenline(model), workload)]
    entries += [
        Entry("transformers", Transformers(model, dtype), workload)
        for dtype in ("float32", "bfloat16")
    ]
    return Case(entries, [Target(bound=2, over=("transformers",))])


def dora_against_lora(clients: int, tokens: int) -> Case:
    setup, dora = TokenlineWithAdmin(MODEL_1_7B), OneAdapter(clients, tokens, tokens, source=DORA)
    plain = Entry("tokenline, LoRA", setup, replace(dora, source=LORA))
    return with_baseline(solo_case("tokenline, DoRA", setup, dora), plain, 0.85)


CASES = {
    **MAIN_CASES,
    "single": with_baseline(
        against_peers(MODEL_135M, SINGLE, 1.15),
        Entry("transformers", Transformers(MODEL_135M), SINGLE),
        2,
    ),
    "batch": with_baseline(
        against_peers(MODEL_135M, BATCH, 1.5),
        Entry("transformers", Transformers(MODEL_135M), BATCH),
        1.5,
    ),
    "adapters": against_peers(MODEL_135M, ADAPTERS, 3),
    "prefix": against_peers(MODEL_135M, PREFIX, 1.5),
    "int8-single": with_baseline(
        against_q8(SINGLE, 1.15), Entry("tokenline", tokenline_setup(MODEL_135M), SINGLE), 1.25
    ),
    "int8-batch": against_q8(BATCH, 1.5),
    "speculation": with_baseline(
        solo_case(
            "tokenline, speculating",
            tokenline_setup(MODEL_135M, "--speculative-tokens 8"),
            RepeatText(clients=1),
        ),
        Entry("tokenline", tokenline_setup(MODEL_135M), RepeatText(clients=1)),
        1.5,
    ),
    "on-vllm": with_baseline(
        solo_case("tokenline on vLLM", TokenlineOnVllm(MODEL_135M, ON_VLLM_FLAGS), BATCH),
        Entry("vLLM, eager", Vllm(MODEL_135M, EAGER_VLLM_FLAGS), BATCH),
        0.95,
    ),
    "zipf": with_baseline(
        solo_case(
            "tokenline, 1,000 adapters",
            TokenlineWithSmallCache(MODEL_135M, adapters=THOUSAND_ADAPTERS),
            Zipf(clients=16, adapters=THOUSAND_ADAPTERS.count),
            adapter_cache_share=1,
        ),
        Entry("tokenline, no adapters", Tokenline(MODEL_135M), Zipf(clients=16)),
        0.7,
        ready_seconds=1.1,
        resident_gb=1.1,
    ),
    "long-single": against_peers(MODEL_135M, LONG_SINGLE, 1.15),
    "long-batch": against_peers(MODEL_135M, LONG_BATCH, 1.5),
    "pause": solo_case(
        "tokenline",
        tokenline_setup(MODEL_135M),
        LongPrompt(clients=2, prompt_tokens=4000, output_tokens=300),
        pause_share=0.1,
    ),
    "clients": with_baseline(
        solo_case(
            "tokenline, 160 clients", tokenline_setup(MODEL_135M), replace(BATCH, clients=160)
        ),
        Entry("tokenline, 16 clients", tokenline_setup(MODEL_135M), BATCH),
        1,
    ),
    **BATCH_JOB_CASES,
    **EMBEDDING_CASES,
    "360m-single": against_peers(MODEL_360M, SINGLE, 1.15),
    "360m-batch": against_peers(MODEL_360M, BATCH, 1.5),
    "360m-adapters": against_peers(MODEL_360M, ADAPTERS, 3),
    "360m-prefix": against_peers(MODEL_360M, PREFIX, 1.5),
    "qwen3.5-single": against_transformers(QWEN3_5, SHORT_SINGLE),
    "qwen3.5-batch": against_transformers(QWEN3_5, SHORT_BATCH),
    "qwen3.5-turn": solo_case(
        "tokenline",
        Tokenline(QWEN3_5),
        SecondTurn(clients=1, prompt_tokens=2000, output_tokens=32),
        second_turn_share=0.2,
    ),
    "gemma3-single": against_transformers(GEMMA3, SHORT_SINGLE),
    "gemma3-batch": against_transformers(GEMMA3, SHORT_BATCH),
    "moe-single": against_transformers(QWEN3_MOE, SHORT_SINGLE),
    "moe-batch": against_transformers(QWEN3_MOE, SHORT_BATCH),
    "dora-load": replace(
        solo_case(
            "tokenline",
            TokenlineWithAdmin(MODEL_1_7B),
            AdapterLoad(clients=1, prompt_tokens=16, output_tokens=16, source=DORA),
            load_seconds=10,
            peak_added_mb=300,
            left_mb=300,
        ),
        restarts=True,  # a second load would use the memory that the first one freed
    ),
    "dora-single": dora_against_lora(clients=1, tokens=32),
    "dora-batch": dora_against_lora(clients=8, tokens=16),
    "startup": replace(
        solo_case("tokenline", Tokenline(MODEL_135M), BATCH, ready_seconds=15, resident_gb=1.5),
        restarts=True,
    ),
}
KL = "kl"  # chosen by name like a case, but it has no servers or rounds
NAMES = [*MAIN_CASES, KL, *(name for name in CASES if name not in MAIN_CASES)]


def select(words: list[str]) -> list[str]:
    """The names of the cases that `words` choose, or of the main cases if there are no words.

    A word is a case's name, the part of several names before the dash, or `all`.
    """
    chosen: list[str] = []
    for word in words or [*MAIN_CASES, KL]:
        names = [name for name in NAMES if word in ("all", name, name.partition("-")[0])]
        if not names:
            raise ValueError(f"{word!r} is no case; there are: {', '.join(NAMES)}")
        chosen += [name for name in names if name not in chosen]
    return chosen
