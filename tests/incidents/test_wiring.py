import pytest
import torch
from support import small_model

from aria_tiny_lab import LabError
from aria_tiny_lab.core.models.products import Float32Products
from aria_tiny_lab.core.models.prompts import random_tokens
from aria_tiny_lab.incidents.rms_norm.kernels import get_kernel
from aria_tiny_lab.incidents.rms_norm.wiring import stream_norms, swapped_norms

IDS = random_tokens(200, 2, 12)


@pytest.mark.parametrize("kind", ["llama", "mixtral", "qwen3", "granitemoe"])
@torch.no_grad()
def test_vllms_wiring_with_transformers_own_arithmetic_changes_no_bit(kind):
    model = small_model(kind, torch.bfloat16)
    before = model(IDS).logits
    with swapped_norms(model, get_kernel("transformers")) as seen:
        assert torch.equal(model(IDS).logits, before)
    with swapped_norms(model, get_kernel("transformers"), get_kernel("truncate")):
        assert not torch.equal(model(IDS).logits, before)
    assert list(seen) == ["0/attn", "0/ffn", "1/attn", "1/ffn", "final"]
    assert torch.equal(model(IDS).logits, before)


def test_a_model_that_is_wired_otherwise_is_refused():
    with pytest.raises(LabError, match="this one is olmo2"):
        stream_norms(small_model("olmo2"))


def test_float32_products_give_the_bits_of_bfloat16_ones():
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(256, 64).bfloat16(), torch.randn(50, 256).bfloat16()
    with Float32Products() as products:
        fast = layer(x)
    assert products.wide and fast.dtype == torch.bfloat16 and (fast != layer(x)).float().mean() < 0.01
