"""The model's own processor, which turns an image into the tower's inputs and a prompt's markup."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import PIL.Image
import transformers
from torch import Tensor
from transformers import PreTrainedConfig

from ...images import refused_by_processor


class Processed(NamedTuple):
    """What the processor makes of one image."""

    markup: str
    num_tokens: int
    inputs: Mapping[str, Tensor]  # by the names of the model's arguments, such as `pixel_values`


class Processor:
    """Runs transformers' processor on one image at a time. It is not safe across threads."""

    def __init__(self, folder: str, architecture: PreTrainedConfig) -> None:
        self._processor = load_processor(folder, architecture)
        self.placeholder: str = self._processor.image_token
        self.token_id: int = architecture.image_token_id

    @property
    def gemma_tokens(self) -> int:
        """The most tokens that a Gemma gives one image, or one of its crops."""
        budget = getattr(self._processor.image_processor, "max_soft_tokens", 0)
        return int(budget or self._processor.image_seq_length)

    def process(self, image: PIL.Image.Image) -> Processed:
        try:
            inputs = self._processor(
                images=[image], text=self.placeholder, add_special_tokens=False, return_tensors="pt"
            )
        except (ValueError, ZeroDivisionError) as error:
            raise refused_by_processor(error) from error
        ids = inputs.pop("input_ids")[0].tolist()
        markup = self._processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
        return Processed(markup, ids.count(self.token_id), tensors)


def load_processor(folder: str, architecture: PreTrainedConfig) -> Any:
    """The model's processor without its parts for video and sound, which need torchvision."""
    fields, _ = transformers.ProcessorMixin.get_processor_dict(folder)
    named = getattr(transformers, fields.get("processor_class", ""), None)
    whole: Any = named or transformers.PROCESSOR_MAPPING[type(architecture)]

    class ForImages(whole):  # type: ignore[misc]
        def check_argument_for_proper_class(self, *_: Any) -> None:
            """Let a part be None."""

    arguments = {name: fields[name] for name in fields.keys() & inspect.signature(whole).parameters}
    arguments |= dict.fromkeys(whole.get_attributes())
    arguments["image_processor"] = transformers.AutoImageProcessor.from_pretrained(
        folder, trust_remote_code=False
    )
    arguments["tokenizer"] = transformers.AutoTokenizer.from_pretrained(
        folder, trust_remote_code=False
    )
    return ForImages(**arguments)
