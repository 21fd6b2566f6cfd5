"""What the packed and the unpacked model share: a transformers network, and adapters on it."""

import contextlib
import functools
import inspect
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tokenline.contract import Adapter, LoadedAdapter, ModelInfo

from ...networks import decoder_name
from ..lora import LoraLayers
from ..model import Span, image_features, rope_positions
from ..prompt_images import ImageAttention


class FallbackModel:
    """A `Model` on transformers' own modules, for an architecture that has no family file."""

    image_attentions: Collection[ImageAttention] = (ImageAttention.CAUSAL,)  # those that it can run

    def __init__(self, network: PreTrainedModel, info: ModelInfo, device: torch.device) -> None:
        self.info = info
        self.device = device
        self.description = ""
        self._network: Any = network  # its arguments and methods vary with the architecture
        self._arguments = inspect.signature(network.forward).parameters
        self._lora = LoraLayers(network)

    def load_adapter(self, adapter: Adapter) -> LoadedAdapter:
        return self._lora.load(adapter)

    def unload_adapter(self, digest: str) -> None:
        self._lora.unload(digest)

    def close(self) -> None:
        """The weights go with the last reference to the model."""

    @contextlib.contextmanager
    def _images_applied(self, spans: Sequence[Span]) -> Iterator[None]:
        """Around one forward pass on these spans: put the images' features into its rows."""
        if not (features := image_features(spans)):
            yield
            return
        table = self._network.get_input_embeddings()
        width, scale = table.embedding_dim, float(getattr(table, "embed_scale", 1.0))

        def replace_rows(_module: Any, _inputs: Any, output: Tensor) -> None:
            for rows, values in features:
                output[0, rows] = (values[:, :width] * scale).to(output)

        def add_part(part: int, _module: Any, _inputs: Any, output: Tensor) -> None:
            for rows, values in features:
                output[0, rows] += values[:, part * width : (part + 1) * width].to(output)

        with contextlib.ExitStack() as hooks:
            hooks.enter_context(table.register_forward_hook(replace_rows))
            for part in range(1, features[0][1].shape[1] // width):  # as `ops.AddImageFeatures`
                layer = self._network.get_submodule(decoder_name(self._network)).layers[part - 1]
                hooks.enter_context(layer.register_forward_hook(functools.partial(add_part, part)))
            yield

    def _multimodal_positions(self, spans: Sequence[Span]) -> Tensor | None:
        """[3, 1, tokens], if an image has moved these spans' positions."""
        if not any(span.images and span.images.runs[0].grid_width for span in spans):
            return None
        return torch.from_numpy(rope_positions(spans)).T[:, None].to(self.device)

    def _vocab_size(self, span: Span) -> int:
        return self._lora.vocab_sizes[span.adapter] if span.adapter else self.info.vocab_size

    def _mask_foreign_ids(self, logits: Tensor, spans: Sequence[Span]) -> Tensor:
        """Rule out the ids that only another row's adapter has, which softcapping lets back in."""
        row = 0
        for span in spans:
            if (own := self._vocab_size(span)) < logits.shape[1]:
                logits[row : row + span.num_logits, own:] = -torch.inf
            row += span.num_logits
        return logits
