from dataclasses import replace

import pytest
import torch
from hypothesis import given, strategies as st

from aria_tiny_lab.tool.quantisation.grid import PER_ROW, PER_TENSOR, Grid
from aria_tiny_lab.tool.quantisation.infer import any_on_a_grid, grids_of

BLOCKS = st.sampled_from([PER_TENSOR, PER_ROW, (1, 32), (32, 32)])
GRIDS = st.one_of(
    st.builds(Grid, st.just("int"), st.integers(3, 8), BLOCKS, st.booleans()),
    st.builds(Grid, st.just("e4m3"), st.just(8), BLOCKS),
)
SEEDS = st.integers(0, 2**16)


def weights(seed, rows=64, columns=128):
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed))


@given(GRIDS, SEEDS, st.integers(1, 70), st.integers(1, 70), st.integers(-12, 12))
def test_no_value_moves_by_more_than_half_a_step(grid, seed, rows, columns, exponent):
    original = weights(seed, rows, columns) * 2.0**exponent
    rounded = grid.quantise(original)
    assert ((rounded.values() - original).abs() <= 0.5001 * grid.steps(rounded)).all()


@given(GRIDS, SEEDS)
def test_the_bits_are_read_off_the_values(grid, seed):
    grid = replace(grid, block=PER_ROW) if grid.block == (32, 32) else grid
    values = grid.quantise(weights(seed)).values()
    assert any_on_a_grid([values])
    assert (grid.number_format, grid.block) in [(found.number_format, found.block) for found in grids_of(values)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@given(seed=SEEDS)
def test_plain_weights_lie_on_no_grid(dtype, seed):
    assert not any_on_a_grid([weights(seed).to(dtype)])
