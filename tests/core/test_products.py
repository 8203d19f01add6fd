import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, strategies as st

from aria_tiny_lab.core.casts import ulp
from aria_tiny_lab.core.models.products import Float32Products


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@given(rows=st.lists(st.integers(0, 9), max_size=2), seed=st.integers(0, 999), biased=st.booleans(), keep=st.booleans())
def test_a_product_is_the_exact_one_rounded_once(dtype, rows, seed, biased, keep):
    generator = torch.Generator().manual_seed(seed)
    shapes = [(*rows, 24), (7, 24), (7,)][: 2 + biased]
    arguments = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
    exact = F.linear(*(tensor.double() for tensor in arguments))
    with Float32Products(keep):
        got = F.linear(*arguments)
    assert got.dtype == dtype and got.shape == exact.shape and got.is_contiguous()
    assert ((got - exact).abs() <= ulp(exact, dtype) / 2 + 1e-5).all()
