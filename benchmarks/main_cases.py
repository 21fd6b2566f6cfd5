"""The cases that run by default: a model of a real size, and what a platform asks of adapters."""

from dataclasses import replace

from benchmarks import machine
from benchmarks.assets import ALL_LINEAR, AdapterSet
from benchmarks.chats import CODE, PROSE, Writing
from benchmarks.comparisons import Case, Entry, alone, beside
from benchmarks.peers import (
    LlamaCpp,
    Setup,
    Tokenline,
    TokenlineFirstStart,
    TokenlineLaterStart,
    TokenlineWithStore,
    TokenlineWithTenants,
    Vllm,
)
from benchmarks.results import Target
from benchmarks.tenancy import INVOCATION, Flood, Judges, Push
from benchmarks.workloads import PeakMemory, Workload

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGEST = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
EIGHT = AdapterSet(8, rank=16, modules=ALL_LINEAR)
FIVE = replace(EIGHT, count=5)

SINGLE = Workload(clients=1)
BATCH = Workload(clients=16)
# Half as long, because llama.cpp needs minutes for a round with adapters.
HALF_BATCH = Workload(clients=16, prompt_tokens=64, output_tokens=64)
ADAPTERS = replace(HALF_BATCH, adapters=EIGHT.count)
LONG = Workload(clients=1, prompt_tokens=4096)
JUDGES = Judges(clients=FIVE.count, prompt_tokens=2000, output_tokens=8, adapters=FIVE.count)
PLACES = 16

# docs/performance.md lists the other candidates.
LLAMA_FLAGS = {
    SINGLE: "-np 1 -c 512 -fa off --cache-ram 0",
    BATCH: "-np 16 -c 8192 -fa off --cache-ram 0",
    ADAPTERS: "-np 16 -c 4096 -fa off --cache-ram 0",
    LONG: "-np 1 -c 4352 -fa off --cache-ram 0",
}
VLLM_SIZES = "--max-model-len 4096 --max-num-seqs 16"
VLLM_FLAGS = f"--dtype float32 {VLLM_SIZES} --kv-cache-memory-bytes {1 << 30}"
LARGEST_VLLM_SIZES = f"{VLLM_SIZES} --kv-cache-memory-bytes {2 << 30}"  # holds all of BATCH
PEERS = ("llama.cpp", "vLLM")
QUANTIZED_BATCH_BOUND = 2 if machine.has_any(machine.VNNI) else 1.5


def ours(model: str, flags: str = "", gguf: str | None = None) -> Setup:
    # One server does for every workload, as adapters in a folder cost nothing until they are used.
    return Tokenline(model, flags, EIGHT, gguf)


def on_one_file(kind: str, workload: Workload, bound: float) -> Case:
    llama = LlamaCpp(LARGEST, LLAMA_FLAGS[workload], EIGHT if workload.adapters else None, kind)
    case = alone("tokenline", ours(LARGEST, gguf=kind), workload)
    return beside(case, Entry("llama.cpp", llama, workload), bound)


def in_16_bits(workload: Workload, bound: float) -> Case:
    entries = [
        Entry("tokenline", ours(LARGEST), workload),
        Entry("llama.cpp", LlamaCpp(LARGEST, LLAMA_FLAGS[workload]), workload),
        Entry("vLLM", Vllm(LARGEST, f"--dtype float32 {LARGEST_VLLM_SIZES}"), workload),
    ]
    return Case(entries, [Target(bound=bound, over=PEERS)])


def in_bfloat16() -> Case:
    vllm = Vllm(LARGEST, f"--dtype bfloat16 {LARGEST_VLLM_SIZES}")
    case = alone("tokenline", ours(LARGEST, "--dtype bfloat16"), BATCH)
    absence = None if machine.has_any(machine.BFLOAT16) else "this CPU has no bfloat16 instructions"
    return replace(beside(case, Entry("vLLM", vllm, BATCH), 1.4), absence=absence)


def drafting(tasks: tuple[str, ...]) -> Case:
    workload = Writing(clients=1, tasks=tasks)
    case = alone("tokenline, drafting", ours(LARGEST, f"--draft-model {SMALL}"), workload)
    return beside(case, Entry("tokenline", ours(LARGEST), workload), 1.4)


def starting(kind: str) -> Case:
    """Servers start in the order of their entries, so the later start follows the first."""
    workload = PeakMemory(clients=1, output_tokens=32)
    entries = [
        Entry("first start", TokenlineFirstStart(LARGEST, gguf=kind), workload),
        Entry("later start", TokenlineLaterStart(LARGEST, gguf=kind), workload),
    ]
    targets = [
        Target(of=entry.name, metric=metric, bound=bound)
        for metric, bound in (("ready_seconds", 15), ("peak_extra_gb", 1.2))
        for entry in entries
    ]
    return Case(entries, targets, restarts=True)


MAIN_CASES = {
    "q4_0-single": on_one_file("Q4_0", SINGLE, 1.2),
    "q4_0-batch": on_one_file("Q4_0", BATCH, QUANTIZED_BATCH_BOUND),
    "q4_k_m-single": on_one_file("Q4_K_M", SINGLE, 1.2),
    "q4_k_m-batch": on_one_file("Q4_K_M", BATCH, QUANTIZED_BATCH_BOUND),
    "q4_k_m-adapters": beside(
        on_one_file("Q4_K_M", ADAPTERS, 4),
        Entry("tokenline, base model", ours(LARGEST, gguf="Q4_K_M"), HALF_BATCH),
        0.75,
    ),
    "q4_k_m-long": on_one_file("Q4_K_M", LONG, 1.6),
    "q4_k_m-start": starting("Q4_K_M"),
    "16bit-single": in_16_bits(SINGLE, 1.15),
    "16bit-batch": in_16_bits(BATCH, 1.5),
    "bfloat16-batch": in_bfloat16(),
    "draft-prose": drafting(PROSE),
    "draft-code": drafting(CODE),
    "push": alone(
        "tokenline",
        TokenlineWithStore(LARGEST, gguf="Q4_K_M"),
        Push(clients=1, prompt_tokens=16, output_tokens=1, source=replace(EIGHT, count=1)),
        push_seconds=2,
    ),
    "flood": alone(
        "tokenline",
        TokenlineWithTenants(SMALL, f"--max-num-seqs {PLACES}"),
        Flood(clients=PLACES, output_tokens=1500),
        flood_slowdown=3,
    ),
    "alora": beside(
        alone(
            "tokenline, aLoRA",
            Tokenline(SMALL, adapters=replace(FIVE, invocation=INVOCATION)),
            JUDGES,
        ),
        Entry("tokenline, LoRA", Tokenline(SMALL, adapters=FIVE), JUDGES),
        3,
    ),
}
