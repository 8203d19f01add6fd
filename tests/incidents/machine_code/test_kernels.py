"""AITER's, vLLM's and our own kernel as machine code. They are compiled when first needed, and then cached."""

import pytest
import torch

from aria_tiny_lab import LabError, diagnose, drift, drift_figure, fingerprint
from aria_tiny_lab.core.models.checkpoint import resolve
from aria_tiny_lab.core.models.prompts import random_tokens
from aria_tiny_lab.incidents.rms_norm import (
    cells_matched,
    chain_drift,
    count_differences,
    first_draw,
    follow_value,
    get_kernel,
    mended_kernel,
    norm_calls,
    published_input,
    set_norms,
)
from aria_tiny_lab.incidents.rms_norm.kernels import from_machine_code
from aria_tiny_lab.incidents.rms_norm.machine_code.aiter_norm import AiterNorm, instance_for
from aria_tiny_lab.vllm_engine.engine import VllmEngine

pytestmark = pytest.mark.triton  # a light set-up fetches no compiler
MOST_DIFFERING = 5e-5
ONES = torch.ones(1024, dtype=torch.bfloat16)


def test_aiters_machine_code_gives_the_published_table_against_vllms():
    table = drift("tiny-mixtral", "aiter-gfx942", published=True)
    assert cells_matched(first_draw(table, "chain")).all(axis=None)
    assert table.attrs["provenance"]["kernels"] == {"aiter-gfx942": "interpreted", "vllm-gfx942": "interpreted"}
    assert "interpreted on CPU" in drift_figure(table).get_suptitle()


@pytest.mark.parametrize("name", ["aiter-gfx942-nearest", "aiter-gfx950", "triton-gfx942"])
def test_a_build_that_rounds_to_nearest_does_not_drift(name):
    assert not chain_drift(name, published_input()).drop(columns="norm").any(axis=None)


@pytest.mark.parametrize("width", [576, 1024, 4096])
@pytest.mark.parametrize(
    ("name", "emulation"),
    [("aiter-gfx942", "truncate"), ("vllm-gfx942", "native"), ("triton-truncate-gfx942", "truncate")],
)
def test_the_emulation_gives_the_bits_of_the_machine_code(name, emulation, width):
    differing, compared = count_differences(get_kernel(name), get_kernel(emulation), [width])
    assert compared > 700_000 and differing <= MOST_DIFFERING * compared


def test_the_comparison_tells_truncation_from_rounding():
    differing, compared = count_differences(get_kernel("aiter-gfx942"), get_kernel("native"), [1024])
    assert differing > compared / 4


@pytest.mark.parametrize(
    ("name", "emulation", "width"),
    [("aiter-gfx942", "truncate", 1001), *(("vllm-gfx942", "native", width) for width in (1, 66, 100, 1001, 8192))],
)
def test_odd_shapes_and_extreme_rows_agree_with_the_emulation_and_inputs_are_left_alone(name, emulation, width):
    x, residual, weight = torch.randn(3, 7, width, generator=torch.Generator().manual_seed(0)).bfloat16()
    x[1], x[2], x[3], x[4, 0], x[5, 0] = 0, 1e17 * x[2], 1e-19 * x[3], torch.inf, torch.nan
    before = x.clone(), residual.clone()
    got, wanted = (
        torch.stack([kernel(x, weight[0], 1e-5), *kernel.fused_add(x, residual, weight[0], 1e-5)])
        for kernel in map(get_kernel, (name, emulation))
    )
    torch.testing.assert_close(got, wanted, rtol=2**-7, atol=0, equal_nan=True)
    torch.testing.assert_close((x, residual), before, rtol=0, atol=0, equal_nan=True)
    assert get_kernel(name)(x[:0], weight[0], 1e-5).shape == (0, width)


def test_the_instance_is_the_one_that_aiters_dispatcher_picks():
    def layout(width):
        return tuple(map(int, instance_for(width, fused=False).arguments[5:10]))

    assert [layout(width)[-1] for width in (1024, 1020, 1022, 1023, 576)] == [8, 4, 2, 1, 2]  # values read at once
    for width in (1, 64, 65, 640, 641, 1024, 1025, 4095, 6145, 8192):
        _, repeats, _, threads, vector = layout(width)
        assert repeats * threads * vector >= width and width % vector == 0


def test_the_selector_in_the_assembly_decides_the_output():
    def with_selector(selector):
        edit = lambda listing: listing.replace("0x7060302", selector)  # noqa: E731
        return from_machine_code("edited", "", AiterNorm("aiter-gfx942", edit))(published_input(), ONES, 1e-5)

    released = get_kernel("aiter-gfx942")(published_input(), ONES, 1e-5)
    assert torch.equal(with_selector("0x7060302"), released)
    assert torch.equal(with_selector("0x3020706"), released.view(-1, 2).flip(1).view(1, -1))  # neighbours swap
    assert (with_selector("0x5040100") != released).float().mean() > 0.99  # the lower halves


def test_rounding_before_the_cast_gives_the_build_that_rounds_to_nearest():
    def mend(value, spare):
        return f"""v_bfe_u32 {spare}, {value}, 16, 1
                   v_add_u32 {spare}, 0x7fff, {spare}
                   v_add_u32 {value}, {spare}, {value}"""

    assert count_differences(mended_kernel(mend), get_kernel("aiter-gfx942-nearest"), [1024])[0] == 0
    assert count_differences(mended_kernel(lambda *_: ""), get_kernel("aiter-gfx942"), [1024])[0] == 0


def test_a_followed_value_loses_its_lower_half_and_reaches_the_output():
    loaded, scaled, weighted, cast, stored = follow_value(published_input(), ONES, 1e-5, lane=3)
    assert loaded.bits & 0xFFFF == 0 and scaled.bits & 0xFFFF != 0
    assert cast.bits >> 16 == weighted.bits >> 16 and stored.instruction.startswith("buffer_store")
    out = get_kernel("aiter-gfx942")(published_input(), ONES, 1e-5).view(torch.int16).int() & 0xFFFF
    assert stored.bits >> 16 in out[0, 24:32].tolist()


def test_the_fingerprint_is_float32_sums_and_truncation():
    found = fingerprint(get_kernel("aiter-gfx942"))
    assert (found.accumulation, found.rounding, found.roundings) == ("float32", "truncate", 1)


@pytest.mark.parametrize("name", ["aiter-gfx942", "vllm-gfx942", "triton-gfx942"])
def test_a_wrong_shape_gets_one_line(name):
    wide = torch.ones(1, 8193, dtype=torch.bfloat16)
    with pytest.raises(LabError, match=r"\A.*widths from 1 to 8192, not 8193.*\Z"):
        get_kernel(name)(wide, wide[0], 1e-5)
    with pytest.raises(LabError, match="the weight must be"):
        get_kernel(name)(published_input(), ONES[:512], 1e-5)


@pytest.mark.vllm
def test_tiny_mixtral_in_vllm_under_aiters_kernel_is_a_precision_defect():
    mixtral = resolve("tiny-mixtral")
    ids = random_tokens(mixtral.text_config.vocab_size, 1, 32)[0].tolist()
    with VllmEngine() as engine, engine.start(mixtral, 1, torch.bfloat16) as model:
        model.apply(set_norms, plain="aiter-gfx942", fused="aiter-gfx942")
        trace = model.trace(ids)
        assert model.apply(norm_calls).keys() == {"plain aiter-gfx942", "fused aiter-gfx942"}
    report = diagnose(mixtral.load(torch.bfloat16), trace)
    assert report.verdict == "precision defect" and "trunc" in report.cause and "norm" in report.location
