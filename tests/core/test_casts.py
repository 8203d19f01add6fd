import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

from aria_tiny_lab.core.casts import Rounding, to_bfloat16, ulp


def independent(values, rounding):
    """ml_dtypes rounds to nearest. Truncation is that, or its neighbour toward zero where that overshoots."""
    with np.errstate(all="ignore"):
        nearest = values.astype(ml_dtypes.bfloat16)
        if rounding == Rounding.TRUNCATE:
            overshoots = np.abs(nearest.astype(np.float64)) > np.abs(values.astype(np.float64))
            nearest = np.where(overshoots, np.nextafter(nearest, np.zeros_like(nearest)), nearest)
        return nearest.astype(np.float32)


def assert_agrees(words, rounding):
    values = np.asarray(words, np.uint32).view(np.float32)
    ours, theirs = to_bfloat16(torch.from_numpy(values), rounding).float().numpy(), independent(values, rounding)
    nan = np.isnan(values)
    assert np.array_equal(np.isnan(ours), nan)
    assert np.array_equal(ours[~nan].view(np.uint32), theirs[~nan].view(np.uint32))


@pytest.mark.parametrize("rounding", Rounding)
def test_every_boundary_with_ties_subnormals_infinities_and_nans(rounding):
    upper = np.arange(2**16, dtype=np.uint32)[:, None] << 16
    assert_agrees((upper | np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)).ravel(), rounding)


@given(st.lists(st.integers(0, 2**32 - 1), min_size=1), st.sampled_from(Rounding))
def test_any_bits(words, rounding):
    assert_agrees(words, rounding)


@given(st.integers(0, 0x7F7E))
def test_an_ulp_is_the_step_to_the_next_value(word):
    value, following = torch.tensor([word, word + 1], dtype=torch.int16).view(torch.bfloat16).double()
    assert ulp(value) == following - value == ulp(-value)
