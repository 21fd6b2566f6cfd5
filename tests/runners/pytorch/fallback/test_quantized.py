"""A checkpoint that bitsandbytes has quantized gives the logits of the weights that it encodes."""

import pytest
import torch
import transformers

from tests.support.adapters import read_adapter
from tests.support.lora import Case, assert_equal_together, load_served, save_base
from tests.support.models import load_reference, save_adapter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """An NF4 checkpoint, in bfloat16 like the published ones, and its weights decoded."""
    root = tmp_path_factory.mktemp("nf4")
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        save_base(root / "base", "llama"), quantization_config=nf4, dtype=torch.bfloat16
    )
    model.save_pretrained(root / "nf4")
    for parameter in model.parameters():
        if hasattr(parameter, "quant_state"):
            parameter.quant_state.dtype = torch.float32  # or decoding would round them
    model.dequantize(torch.float32).save_pretrained(root / "decoded")
    return root / "nf4", root / "decoded"


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_nf4_is_served_with_lora_and_dora(folders, tmp_path, dtype):
    nf4, decoded = folders
    model = load_served(nf4, dtype=dtype)
    cases = [Case.of("the base", None, load_reference(decoded))]
    for name in ("lora", "dora"):
        folder = save_adapter(decoded, tmp_path / name, use_dora=name == "dora")
        model.load_adapter(adapter := read_adapter(folder))
        cases.append(Case.of(name, adapter.digest, load_reference(decoded, folder)))
    assert_equal_together(model, cases)
