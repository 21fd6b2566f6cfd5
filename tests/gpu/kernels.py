"""Each kernel against the reference back end, on odd sizes and in memory full of NaN."""

import random
from types import SimpleNamespace

import torch

from runners.pytorch import ops
from runners.pytorch.backends.cuda.kernels import attention, lora, recurrent, rowwise
from runners.pytorch.backends.cuda.slots import AdapterSlots
from runners.pytorch.backends.cuda.step import StepLayout
from runners.pytorch.backends.cuda.transfer import upload
from runners.pytorch.backends.cuda.weights import Projection
from runners.pytorch.backends.reference.experts import FUNCTIONS
from runners.pytorch.backends.reference.operations import ReferenceOperations, _visibility
from runners.pytorch.backends.reference.rows import StepRows
from runners.pytorch.lora.patch import Patch
from runners.pytorch.model import NO_PAGE, PAGE_TOKENS, CacheSpec, Span

CPU = torch.device("cpu")
TOLERANCES = {torch.float32: 2e-4, torch.float16: 6e-3, torch.bfloat16: 5e-2}
SPEC = CacheSpec(page_bytes=1, window_page_bytes=1)


class Trial:
    """Makes inputs for a kernel on a device, and compares its results with float32 on the CPU."""

    def __init__(self, device, dtype):
        self.device, self.dtype = device, dtype
        torch.manual_seed(0)

    def rows(self, count, width):
        """Columns out of the middle of a wider tensor."""
        wide = torch.full((count, width + 8), torch.nan)
        wide[:, 3:-5] = torch.randn(count, width)
        return wide.to(self.device, self.dtype)[:, 3:-5]

    def step(self, spans, slots=None, num_slots=0, padded_rows=None):
        layout = StepLayout(spans, SPEC, slots or {}, num_slots, padded_rows)
        return layout.views(upload(layout.packed(), self.device))

    def assert_equal(self, actual, expected):
        limit = TOLERANCES[self.dtype]
        torch.testing.assert_close(plain(actual), expected, atol=limit, rtol=limit, equal_nan=True)


def plain(tensor):
    return tensor.to(CPU, torch.float32, copy=True)


def reference(op, inputs, spans=None, tensors=None, state=None):
    spans = spans or [Span(0, [0] * len(inputs[0]), 0, (), 0)]
    weights = SimpleNamespace(float32=(tensors or {}).get, device=CPU, dtype=torch.float32)
    rows, cache = StepRows(spans, {None: None}, CPU), SimpleNamespace(views={op: state})
    rows.segments = []
    return ReferenceOperations(rows, weights, cache).run(op, [plain(x) for x in inputs])


def source(width):
    return ops.Embed("source", 1, width)


def check_norm(trial, width, size, name, offset):
    x, y, gains = trial.rows(19, width), trial.rows(19, width), torch.randn(size)
    op = ops.Norm(source(width), name, 1e-5, size, offset)
    options = gains.to(trial.device) if name else None, size, op.epsilon, offset
    for added in (None, y):
        total, normed = rowwise.add_and_norm(x, added, *options)
        trial.assert_equal(total, plain(x) if added is None else plain(x) + plain(y))
        trial.assert_equal(normed, reference(op, [total], tensors={"norm.weight": gains}))


def check_rope(trial, heads, head_dim, pairs):
    x = trial.rows(37, heads * head_dim)
    op = ops.Rope(source(heads * head_dim), ops.Rotation(torch.rand(pairs)), head_dim)
    angles = (torch.arange(37)[:, None] * op.rotation.frequencies).to(trial.device)
    trial.assert_equal(rowwise.rope(x, angles.cos(), angles.sin(), head_dim), reference(op, [x]))


def check_gate(trial, function, width):
    x, y = trial.rows(21, width), trial.rows(21, width)
    x[:2, 0] = torch.tensor([-40.0, 40.0])
    trial.assert_equal(rowwise.gate(x, y, function), FUNCTIONS[function](plain(x)) * plain(y))


def check_attention(trial, heads, kv_heads, size, window=None, softcap=None, has_sinks=False):
    """Prompts in chunks beside single tokens, and then a step that is padded for a graph."""
    free = random.Random(0).sample(range(14), 14)
    tables = [free[:5], free[5:9], free[9:10]]
    shape = 14, 3, 2, PAGE_TOKENS, kv_heads, size  # the middle one of three layers
    pages = torch.full(shape, torch.nan, device=trial.device, dtype=trial.dtype)
    expected_pool = torch.zeros(pages[:, 1].shape)
    sinks = torch.randn(heads) * 2 if has_sinks else None
    done = [0, 0, 0]
    for sizes, padded_rows in [((131, 70, 1), None), ((1, 29, 2), None), ((2, 1, 0), 4)]:
        spans = []
        for index, count in enumerate(sizes):
            passed = max(0, done[index] - window + 1) // PAGE_TOKENS if window else 0
            table = [NO_PAGE] * passed + tables[index][passed:]
            spans += [Span(index, [0] * count, done[index], table, count)] if count else []
            done[index] += count
        count = sum(sizes)
        q, k, v = (trial.rows(padded_rows or count, n * size) for n in (heads, kv_heads, kv_heads))
        paging = trial.step(spans, padded_rows=padded_rows).full
        attention.store(k, v, pages[:, 1], paging)
        own_sinks = sinks.to(trial.device) if has_sinks else None
        actual = attention.attend(q, pages[:, 1], paging, size**-0.5, window, softcap, own_sinks)

        paged, pools = StepRows(spans, {None: None}, CPU).paged(False), expected_pool.unbind(1)
        q, k, v = (plain(x[:count]).unflatten(1, (-1, size)) for x in (q, k, v))
        paged.store(pools, k, v)
        options = {"scaling": size**-0.5, "softcap": softcap, "sinks": sinks}
        expected = paged.attend(pools, q, _visibility(window), **options)
        trial.assert_equal(actual[:count], expected.flatten(1))
        assert not actual[count:].any()
        assert torch.equal(plain(pages[:, 1]).nan_to_num(), expected_pool)
        assert pages[:, ::2].isnan().all()


def recurrent_steps(trial, shape):
    """Each step's spans, runs and count of rows, and states for the kernel and the reference."""
    states = torch.full((4, 2, *shape), torch.nan, device=trial.device)[:, 1]
    expected, done = plain(states), [0, 0, 0]
    for sizes, padded_rows in [((9, 1, 2), None), ((2, 5, 1), None), ((1, 1, 1), 4)]:
        spans = [Span(i, [0] * n, done[i], (), n, state=3 - i) for i, n in enumerate(sizes)]
        done = [start + size for start, size in zip(done, sizes, strict=True)]
        runs = trial.step(spans, padded_rows=padded_rows).runs
        yield spans, runs, sum(sizes), states, expected
        trial.assert_equal(states, expected)


def check_convolution(trial, width, taps, has_bias):
    op = ops.Convolution(source(width), "conv", taps, has_bias)
    tensors = {name: torch.randn(shape) for name, shape in op.tensors.items()}
    weight, bias, *_ = *(x.to(trial.device) for x in tensors.values()), None
    for spans, runs, count, states, expected in recurrent_steps(trial, (max(1, taps - 1), width)):
        x = trial.rows(len(runs.positions), width)
        actual = recurrent.convolve(x, weight, bias, states, runs)
        trial.assert_equal(actual[:count], reference(op, [x[:count]], spans, tensors, expected))
        assert actual.isfinite().all()


def check_delta_rule(trial, heads, key_heads, key_dim, value_dim):
    widths = heads * value_dim, key_heads * key_dim, key_heads * key_dim, heads, heads
    op = ops.DeltaRule(*map(source, widths), "delta", key_dim)
    tensors = {name: torch.randn(shape) - 1 for name, shape in op.tensors.items()}
    held = [x.to(trial.device) for x in tensors.values()]
    for spans, runs, count, states, expected in recurrent_steps(trial, (heads, key_dim, value_dim)):
        inputs = [trial.rows(len(runs.positions), width) for width in widths]
        actual = recurrent.delta_rule(inputs, *held, states, runs)
        wanted = reference(op, [x[:count] for x in inputs], spans, tensors, expected)
        trial.assert_equal(actual[:count], wanted)
        assert actual.isfinite().all()


def check_lora(trial, inputs, outputs):
    """Ranks differ by adapter and by layer, and later adapters take the slots of earlier ones."""
    layers = [ops.Linear(source(inputs), f"layer {i}", size) for i, size in enumerate(outputs)]
    bounds = [sum(outputs[:i]) for i in range(len(outputs) + 1)]
    like = torch.empty(0, inputs, device=trial.device, dtype=trial.dtype)
    slots = AdapterSlots([projection := Projection(layers, bounds, like, None)], 5)
    ranks = {"wide": (37, 16, 3), "narrow": (1, 0, 5), "even": (16, 16, 16), "late": (0, 21, 2)}
    patches = {
        digest: {
            op.name: Patch(
                a=(torch.randn(inputs, rank) * inputs**-0.5).to(trial.device),
                b=(torch.randn(rank, op.outputs) * rank**-0.5).to(trial.device),
            )
            for op, rank in zip(layers, own, strict=True)
            if rank
        }
        for digest, own in ranks.items()
    } | {None: {}}
    for mix, padded_rows in [
        ([("wide", 19), (None, 2), ("narrow", 1), ("even", 3), ("wide", 1)], None),
        ([("late", 1), ("even", 1), (None, 1), ("narrow", 1), ("late", 1)], 8),
    ]:
        spans = [Span(0, [0] * size, 0, (), size, digest) for digest, size in mix]
        lent = slots.assign({digest: slots.split(patches[digest], 0) for digest, _ in mix})
        step = trial.step(spans, lent, slots.count, padded_rows)
        x, y = trial.rows(len(step.ids), inputs), trial.rows(len(step.ids), bounds[-1])
        expected = plain(y)
        for row, digest in enumerate(digest for digest, size in mix for _ in range(size)):
            for op, start in zip(layers, bounds, strict=False):
                if patch := patches[digest].get(op.name):
                    out = expected[row : row + 1, start : start + op.outputs]
                    Patch(a=plain(patch.a), b=plain(patch.b)).apply_to_linear(plain(x[[row]]), out)
        lora.add_lora(x, y, slots.stacks[projection], step.tiles)
        trial.assert_equal(y, expected)


def _case(check, *sizes, **options):
    return lambda device, dtype: check(Trial(device, dtype), *sizes, **options)


KERNEL_CASES = {
    "norm of a row": _case(check_norm, 2309, 2309, "norm", 1.0),
    "norm of heads": _case(check_norm, 105, 21, "norm", 0.0),
    "norm with no weight": _case(check_norm, 84, 84, None, 0.0),
    "rope": _case(check_rope, 5, 22, 11),
    "partial rope": _case(check_rope, 3, 27, 3),
    "silu": _case(check_gate, "silu", 2051),
    "gelu": _case(check_gate, "gelu_tanh", 107),
    "sigmoid": _case(check_gate, "sigmoid", 1),
    "grouped attention": _case(check_attention, 6, 2, 20),
    "attention in a window": _case(check_attention, 3, 3, 10, window=37, softcap=1.5),
    "attention with sinks": _case(check_attention, 4, 2, 64, window=5, has_sinks=True),
    "attention with a large group": _case(check_attention, 17, 1, 8, has_sinks=True),
    "attention with a wide head": _case(check_attention, 1, 1, 130),
    "convolution": _case(check_convolution, 301, 4, True),
    "convolution of one tap": _case(check_convolution, 7, 1, False),
    "delta rule": _case(check_delta_rule, 4, 2, 12, 35),
    "LoRA": _case(check_lora, 203, (270, 7, 41)),
    "LoRA on aligned layers": _case(check_lora, 9, (32, 16, 272)),
}
