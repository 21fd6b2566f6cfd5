"""transformers' vision tower and projector, loaded without the language model beside them."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from tokenline.contract import Adapter
from tokenline.errors import AdapterError

from ...naming import Naming
from ...networks import auto_class, is_in, towers
from ..fallback.linear import has_float16_kernels, narrow_linears
from ..fallback.network import quiet_loading
from ..lora import LoraLayers


class Encoding(NamedTuple):
    """What the tower makes of one image."""

    features: Tensor  # as `ImageTokens.features`, for all of the image's tokens
    grid_width: int  # as `ImageTokens.grid_width`


class Tower:
    """Encodes one image at a time. Adapters may be loaded while another thread encodes."""

    def __init__(self, network: Any) -> None:
        self._network = network
        self._naming = Naming.of(network)
        self._lora = LoraLayers(network)
        self._arguments = inspect.signature(network.base_model.get_image_features).parameters
        # A feature takes the place of a table's row, which Gemma then scales.
        self._row_scale = float(getattr(network.get_input_embeddings(), "embed_scale", 1.0))

    def call_before_each_module(self, hook: Callable[[], None]) -> None:
        for module in self._network.modules():
            module.register_forward_pre_hook(lambda *_: hook())

    def load_adapter(self, adapter: Adapter) -> int:
        """Take an adapter's tensors for the tower, or raise `AdapterError`. Returns their bytes."""
        part = self._naming.tower_part(adapter)
        if part is None:
            return 0
        if adapter.invocation_ids:  # the pages before its invocation are the base model's too
            raise AdapterError("it is an activated LoRA that also changes the vision tower")
        return self._lora.load_translated(part).size_bytes

    def unload_adapter(self, digest: str) -> None:
        self._lora.unload(digest)

    def is_changed_by(self, adapter: str | None) -> bool:
        return adapter in self._lora.vocab_sizes

    @torch.inference_mode()
    def encode(self, inputs: Mapping[str, Tensor], adapter: str | None) -> Encoding:
        network = self._network
        arguments = {
            name: value.to(network.device, network.dtype if value.is_floating_point() else None)
            for name, value in inputs.items()
            if name in self._arguments
        }
        with self._lora.applied([(adapter, 1)], []):
            output = network.base_model.get_image_features(**arguments, return_dict=True)
        # Qwen3-VL's DeepStack takes further features from inside the tower.
        deeper = getattr(output, "deepstack_features", None) or ()
        parts = [_rows(output.pooler_output) / self._row_scale, *map(_rows, deeper)]
        grid_width = 0
        if "image_grid_thw" in inputs:
            merged = network.config.vision_config.spatial_merge_size
            grid_width = int(inputs["image_grid_thw"][0, 2]) // merged
        return Encoding(torch.cat(parts, dim=1), grid_width)


def _rows(tiles: Any) -> Tensor:
    """float32 [tokens, width] on the CPU, from a batch or a list of an image's tiles."""
    return torch.cat([tile.reshape(-1, tile.shape[-1]) for tile in tiles]).float().cpu()


def load_tower(
    folder: str, architecture: PreTrainedConfig, device: torch.device, dtype: str
) -> Tower:
    """`dtype` is TOKENLINE_DTYPE. Raises `ValueError` if any of the tower's weights is missing."""
    is_default_cpu = (dtype, device.type) == ("auto", "cpu")
    with quiet_loading():
        network, report = auto_class(architecture, whole=True).from_pretrained(
            folder,
            config=_without_decoder(architecture),
            dtype="float32" if is_default_cpu else dtype,
            device_map={"": device},
            weights_only=True,
            key_mapping={r"\b(embed_tokens\w*|lm_head)\.": "unread."},
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    faults = [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]
    faults += [name for name in report["unexpected_keys"] if "scale" in name]  # it is quantized
    parts = towers(network)
    for name in sorted(faults):
        if any(is_in(name, part) for part in parts):
            raise ValueError(f"the weights do not fit config.json at {name}")
    network.eval().requires_grad_(False)
    if is_default_cpu and has_float16_kernels():  # half the memory, and faster than MKL on AMD
        narrow_linears(network.base_model)
    return Tower(network)


def _without_decoder(architecture: PreTrainedConfig) -> PreTrainedConfig:
    """A config whose language model has no layers and one token, and so takes no memory."""
    config = copy.deepcopy(architecture)
    text = config.get_text_config(decoder=True)
    sizes = {"num_hidden_layers": 0, "vocab_size": 1, "vocab_size_per_layer_input": 1}
    vars(text).update(sizes, pad_token_id=None, bos_token_id=None, eos_token_id=None)
    return config
