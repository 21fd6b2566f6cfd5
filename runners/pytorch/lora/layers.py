"""Running a step whose rows have different adapters.

The base model's weights never change. For the length of one step, each module that an adapter in
it changes gets a wrapped `forward`, which runs the base for all rows and then each adapter's patch
on its own. Other modules, and steps with no adapter, pay nothing.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tokenline.contract import Adapter, LoadedAdapter
from tokenline.errors import AdapterError

from ...naming import Naming
from .fit import fit
from .network import NetworkView
from .patch import Patch, size_bytes

# (digest or None, rows), in row order. A lone adapter takes all rows, whatever their number.
Segments = Sequence[tuple[str | None, int]]


class _RowGroups:
    """A step's rows, gathered so that each adapter does one product per module."""

    def __init__(self, segments: Segments) -> None:
        rows: dict[str | None, list[int]] = {}
        self.num_rows = 0
        for digest, count in segments:
            rows.setdefault(digest, []).extend(range(self.num_rows, self.num_rows + count))
            self.num_rows += count
        self.digests = list(rows)
        self.sizes = [len(group) for group in rows.values()]
        order = [row for group in rows.values() for row in group]
        is_in_order = order == list(range(self.num_rows))
        self._order = None if is_in_order else torch.tensor(order)
        self._inverse = None if self._order is None else self._order.argsort()

    def gather(self, tensor: Tensor, dim: int = 0) -> tuple[Tensor, Sequence[Tensor]]:
        """Return the tensor in group order, and a view of it for each group."""
        if len(self.sizes) == 1:
            return tensor, [tensor]
        if tensor.shape[dim] != self.num_rows:
            raise RuntimeError("a module with an adapter did not get one row for each token")
        if self._order is not None:
            self._order = self._order.to(tensor.device)
            tensor = tensor.index_select(dim, self._order)
        return tensor, tensor.split_with_sizes(self.sizes, dim)

    def scatter(self, tensor: Tensor, dim: int = 0) -> Tensor:
        """Put rows that are in group order back in the order of the step."""
        if self._inverse is None:
            return tensor
        self._inverse = self._inverse.to(tensor.device)
        return tensor.index_select(dim, self._inverse)


class LoraLayers:
    """Holds the adapters of a transformers model, and applies them to its forward passes.

    `load` and `unload` may be called while another thread is inside `applied`.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._patches: dict[str | None, dict[str, Patch]] = {None: {}}
        self.vocab_sizes: dict[str, int] = {}  # by digest

    @functools.cached_property
    def _network(self) -> NetworkView:
        return NetworkView(self._model)

    @functools.cached_property
    def _naming(self) -> Naming:
        return Naming.of(self._model)

    def load(self, adapter: Adapter) -> LoadedAdapter:
        if adapter.has_stacks:
            raise AdapterError(
                "it has LoRA on experts (target_parameters), which cannot be applied to a model "
                "that runs on transformers' own modules"
            )
        return self.load_translated(self._naming.translate(adapter))

    @torch.no_grad()
    def load_translated(self, adapter: Adapter) -> LoadedAdapter:
        """For an adapter whose tensors have the network's own names."""
        patches, vocab_size = fit(adapter, self._network)
        self._patches[adapter.digest], self.vocab_sizes[adapter.digest] = patches, vocab_size
        return LoadedAdapter(size_bytes=size_bytes(patches), vocab_size=vocab_size)

    def patches(self, digest: str) -> dict[str, Patch]:
        """Return what a loaded adapter changes, by module."""
        return self._patches[digest]

    def unload(self, digest: str) -> None:
        self._patches.pop(digest, None)
        self.vocab_sizes.pop(digest, None)

    @contextlib.contextmanager
    def applied(self, segments: Segments, head_segments: Segments) -> Iterator[None]:
        """Apply adapters for one forward pass. `head_segments` are for the rows that get logits."""
        digests = {digest for digest, _ in segments if digest}
        if not digests:
            yield
            return
        network, body, head = self._network, _RowGroups(segments), _RowGroups(head_segments)
        width = max(network.vocab_size, *(self.vocab_sizes[digest] for digest in digests))
        originals = []
        try:
            for name in {name for digest in digests for name in self._patches[digest]}:
                groups = head if network.is_in_head(name) else body
                patches = [self._patches[digest].get(name) for digest in groups.digests]
                if not any(patches):
                    continue
                module = network.modules[name]
                run: Callable[..., Tensor] = _run_replacements
                if network.is_linear(name):
                    run = functools.partial(_run_linear, width if name == network.head else 0)
                elif name in network.shapes:
                    run = functools.partial(_run_embedding, module)
                # accelerate keeps a `forward` of its own here, which fetches offloaded weights.
                originals.append((module, module.__dict__.get("forward")))
                module.__dict__["forward"] = functools.partial(run, module.forward, groups, patches)
            yield
        finally:
            for module, original in originals:
                del module.__dict__["forward"]
                if original:
                    module.__dict__["forward"] = original


_Forward = Callable[..., Tensor]
_Patches = Sequence[Patch | None]  # one for each group


def _run_linear(
    width: int, base: _Forward, groups: _RowGroups, patches: _Patches, x: Tensor
) -> Tensor:
    result = base(x)
    if width > result.shape[-1]:
        result = functional.pad(result, (0, width - result.shape[-1]), value=-torch.inf)
    _, inputs = groups.gather(x.reshape(-1, x.shape[-1]).to(result.device))
    out, outputs = groups.gather(result.reshape(-1, result.shape[-1]))
    for patch, rows, out_rows in zip(patches, inputs, outputs, strict=True):
        if patch:
            patch.apply_to_linear(rows, out_rows)
    return groups.scatter(out).view(result.shape)


def _run_embedding(
    module: nn.Embedding, base: _Forward, groups: _RowGroups, patches: _Patches, ids: Tensor
) -> Tensor:
    result = base(ids.clamp(max=module.num_embeddings - 1))  # an added token's row is patched
    factor = getattr(module, "embed_scale", 1.0)
    if isinstance(factor, Tensor):
        factor = factor.to(result)
    _, inputs = groups.gather(ids.reshape(-1).to(result.device))
    out, outputs = groups.gather(result.reshape(-1, result.shape[-1]))
    for patch, rows, out_rows in zip(patches, inputs, outputs, strict=True):
        if patch:
            patch.apply_to_embedding(rows.contiguous(), out_rows, factor)
    return groups.scatter(out).view(result.shape)


def _run_replacements(
    base: _Forward, groups: _RowGroups, patches: _Patches, *args: Any, **kwargs: Any
) -> Tensor:
    """Run a norm or a position table, and let each adapter's replacement overwrite its own rows.

    These modules are cheap and their arguments vary, so each replacement runs on all rows.
    """
    result = base(*args, **kwargs)

    def moved(value: Any) -> Any:
        return value.to(result.device) if isinstance(value, Tensor) else value

    # A norm over heads may get [1, heads, rows, size]: a transposed view, with rows outermost.
    dims = [dim for dim in range(result.ndim - 1) if result.shape[dim] == groups.num_rows]
    dim = max(dims, key=result.stride, default=0)
    out, outputs = groups.gather(result, dim)
    for index, patch in enumerate(patches):
        if patch and patch.replacement:
            own = patch.replacement.forward(
                *map(moved, args), **{k: moved(v) for k, v in kwargs.items()}
            )
            outputs[index].copy_(groups.gather(own, dim)[1][index])
    return groups.scatter(out, dim)
