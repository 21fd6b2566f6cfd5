"""The cases that run by default: a model of a real size, and what a platform asks of adapters."""

from dataclasses import replace

from benchmarks import machine
from benchmarks.assets import ALL_LINEAR, AdapterSet
from benchmarks.chats import CODE, PROSE, FixedTasks
from benchmarks.comparisons import Case, Entry, solo_case, with_baseline
from benchmarks.results import Target
from benchmarks.setups import (
    LlamaCpp,
    Setup,
    Tokenline,
    TokenlineFirstStart,
    TokenlineLaterStart,
    TokenlineWithStore,
    TokenlineWithTenants,
    Vllm,
)
from benchmarks.tenancy import INVOCATION, Flood, Judges, Push
from benchmarks.workloads import PeakMemory, Workload

MODEL_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_1_7B = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
EIGHT_ADAPTERS = AdapterSet(8, rank=16, modules=ALL_LINEAR)
FIVE_ADAPTERS = replace(EIGHT_ADAPTERS, count=5)

SINGLE = Workload(clients=1)
BATCH = Workload(clients=16)
# Half as long, because llama.cpp needs minutes for a round with adapters.
HALF_BATCH = Workload(clients=16, prompt_tokens=64, output_tokens=64)
ADAPTERS = replace(HALF_BATCH, adapters=EIGHT_ADAPTERS.count)
LONG = Workload(clients=1, prompt_tokens=4096)
JUDGES = Judges(
    clients=FIVE_ADAPTERS.count, prompt_tokens=2000, output_tokens=8, adapters=FIVE_ADAPTERS.count
)
FLOOD_MAX_NUM_SEQS = 16

# The fastest flags for each workload; docs/performance.md says what was tried.
LLAMA_FLAGS = {
    SINGLE: "-np 1 -c 512 -fa off --cache-ram 0",
    BATCH: "-np 16 -c 8192 -fa off --cache-ram 0",
    ADAPTERS: "-np 16 -c 4096 -fa off --cache-ram 0",
    LONG: "-np 1 -c 4352 -fa on --cache-ram 0",
}
VLLM_SIZES = "--max-model-len 4096 --max-num-seqs 16"
VLLM_FLAGS = f"--dtype float32 {VLLM_SIZES} --kv-cache-memory-bytes {1 << 30}"
VLLM_SIZES_1_7B = f"{VLLM_SIZES} --kv-cache-memory-bytes {2 << 30}"  # holds all of BATCH
PEERS = ("llama.cpp", "vLLM")
QUANTIZED_BATCH_BOUND = 2 if machine.has_any(machine.VNNI) else 1.5


def tokenline_setup(model: str, flags: str = "", gguf: str | None = None) -> Setup:
    """tokenline with eight adapters on disk. They cost nothing until used, so cases share it."""
    return Tokenline(model, flags, EIGHT_ADAPTERS, gguf)


def on_same_gguf(kind: str, workload: Workload, bound: float) -> Case:
    """tokenline must reach `bound` times llama.cpp, both serving one file of type `kind`."""
    llama = LlamaCpp(
        MODEL_1_7B, LLAMA_FLAGS[workload], EIGHT_ADAPTERS if workload.adapters else None, kind
    )
    case = solo_case("tokenline", tokenline_setup(MODEL_1_7B, gguf=kind), workload)
    return with_baseline(case, Entry("llama.cpp", llama, workload), bound)


def in_16_bits(workload: Workload, bound: float) -> Case:
    entries = [
        Entry("tokenline", tokenline_setup(MODEL_1_7B), workload),
        Entry("llama.cpp", LlamaCpp(MODEL_1_7B, LLAMA_FLAGS[workload]), workload),
        Entry("vLLM", Vllm(MODEL_1_7B, f"--dtype float32 {VLLM_SIZES_1_7B}"), workload),
    ]
    return Case(entries, [Target(bound=bound, over=PEERS)])


def in_bfloat16() -> Case:
    vllm = Vllm(MODEL_1_7B, f"--dtype bfloat16 {VLLM_SIZES_1_7B}")
    case = solo_case("tokenline", tokenline_setup(MODEL_1_7B, "--dtype bfloat16"), BATCH)
    skip_reason = (
        None if machine.has_any(machine.BFLOAT16) else "this CPU has no bfloat16 instructions"
    )
    return replace(with_baseline(case, Entry("vLLM", vllm, BATCH), 1.4), skip_reason=skip_reason)


def with_draft_model(tasks: tuple[str, ...]) -> Case:
    workload = FixedTasks(clients=1, tasks=tasks)
    case = solo_case(
        "tokenline, drafting", tokenline_setup(MODEL_1_7B, f"--draft-model {MODEL_135M}"), workload
    )
    return with_baseline(case, Entry("tokenline", tokenline_setup(MODEL_1_7B), workload), 1.4)


def first_and_later_start(kind: str) -> Case:
    """Time a start with cold caches, and then one with warm caches. Entries start in order."""
    workload = PeakMemory(clients=1, output_tokens=32)
    entries = [
        Entry("first start", TokenlineFirstStart(MODEL_1_7B, gguf=kind), workload),
        Entry("later start", TokenlineLaterStart(MODEL_1_7B, gguf=kind), workload),
    ]
    targets = [
        Target(of=entry.name, metric=metric, bound=bound)
        for metric, bound in (("ready_seconds", 15), ("peak_extra_gb", 1.2))
        for entry in entries
    ]
    return Case(entries, targets, restarts=True)


MAIN_CASES = {
    "q4_0-single": on_same_gguf("Q4_0", SINGLE, 1.2),
    "q4_0-batch": on_same_gguf("Q4_0", BATCH, QUANTIZED_BATCH_BOUND),
    "q4_k_m-single": on_same_gguf("Q4_K_M", SINGLE, 1.2),
    "q4_k_m-batch": on_same_gguf("Q4_K_M", BATCH, QUANTIZED_BATCH_BOUND),
    "q4_k_m-adapters": with_baseline(
        on_same_gguf("Q4_K_M", ADAPTERS, 4),
        Entry("tokenline, base model", tokenline_setup(MODEL_1_7B, gguf="Q4_K_M"), HALF_BATCH),
        0.75,
    ),
    "q4_k_m-long": on_same_gguf("Q4_K_M", LONG, 1.6),
    "q4_k_m-start": first_and_later_start("Q4_K_M"),
    "16bit-single": in_16_bits(SINGLE, 1.15),
    "16bit-batch": in_16_bits(BATCH, 1.5),
    "bfloat16-batch": in_bfloat16(),
    "draft-prose": with_draft_model(PROSE),
    "draft-code": with_draft_model(CODE),
    "push": solo_case(
        "tokenline",
        TokenlineWithStore(MODEL_1_7B, gguf="Q4_K_M"),
        Push(clients=1, prompt_tokens=16, output_tokens=1, source=replace(EIGHT_ADAPTERS, count=1)),
        push_seconds=2,
    ),
    "flood": solo_case(
        "tokenline",
        TokenlineWithTenants(MODEL_135M, f"--max-num-seqs {FLOOD_MAX_NUM_SEQS}"),
        Flood(clients=FLOOD_MAX_NUM_SEQS, output_tokens=1500),
        flood_slowdown=3,
    ),
    "alora": with_baseline(
        solo_case(
            "tokenline, aLoRA",
            Tokenline(MODEL_135M, adapters=replace(FIVE_ADAPTERS, invocation=INVOCATION)),
            JUDGES,
        ),
        Entry("tokenline, LoRA", Tokenline(MODEL_135M, adapters=FIVE_ADAPTERS), JUDGES),
        3,
    ),
}
