import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, strategies as st

from aria_tiny_lab import LabError, fingerprint
from aria_tiny_lab.core.casts import ulp
from aria_tiny_lab.incidents.rms_norm.experiment import cells_matched, chain_drift, published_input
from aria_tiny_lab.incidents.rms_norm.kernels import find_kernel, get_kernel


def inputs(seed, width, rows=6):
    x, residual, weight = torch.randn(3, rows, width, generator=torch.Generator().manual_seed(seed)).bfloat16()
    return x, residual, weight[0]


def cells(name):
    return cells_matched(chain_drift(get_kernel(name), published_input())).to_numpy().sum()


@given(st.integers(0, 999), st.integers(2, 300))
def test_native_errs_by_half_an_ulp_and_truncation_by_one_toward_zero(seed, width):
    x, _, weight = inputs(seed, width)
    exact = F.rms_norm(x.double(), [width], weight.double(), 1e-5)
    nearest, truncated = (get_kernel(name)(x, weight, 1e-5).double() for name in ("native", "truncate"))
    assert ((nearest - exact).abs() <= 0.501 * ulp(exact)).all()
    loss = (exact.abs() - truncated.abs()) / ulp(exact)
    assert ((loss > -0.001) & (loss < 1.001)).all()


def test_the_fused_emulation_truncates_the_residual_and_normalises_the_unrounded_sum():
    x, residual, weight = inputs(0, 512)
    out, total = get_kernel("truncate").fused_add(x, residual, weight, 1e-5)
    exact = x.float() + residual.float()
    assert (total.float().abs() <= exact.abs()).all() and (total != x + residual).any()
    assert (out != get_kernel("truncate")(total, weight, 1e-5)).float().mean() > 0.05


def test_only_truncation_gives_the_published_table():
    assert (cells("truncate"), cells("native"), cells("transformers")) == (20, 0, 0)


def test_a_missing_kernel_is_an_error_and_never_a_fallback():
    with pytest.raises(LabError, match="Unknown kernel"):
        get_kernel("fast")
    if not torch.version.hip:
        assert find_kernel("aiter") is None
        with pytest.raises(LabError, match="needs a ROCm GPU"):
            get_kernel("aiter")


@pytest.mark.triton
@pytest.mark.parametrize("where", ["anywhere", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("name", "twin"), [("triton", "native"), ("triton-truncate", "truncate")])
@pytest.mark.parametrize("width", [1024, 2560])
def test_triton_gives_the_bits_of_its_emulation(where, name, twin, width):
    x, residual, weight = inputs(1, width)
    real, emulated = get_kernel(name), get_kernel(twin)
    assert where in ("anywhere", real.device)
    assert (real(x, weight, 1e-5) != emulated(x, weight, 1e-5)).float().mean() < 1e-3
    out, total = real.fused_add(x, residual, weight, 1e-5)
    wanted, wanted_total = emulated.fused_add(x, residual, weight, 1e-5)
    assert torch.equal(total, wanted_total)
    assert ((out.float() - wanted).abs() <= 2 * ulp(wanted)).all()
    assert cells(name) == cells(twin)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("aiter", "vllm")])
def test_a_vendors_kernel_is_an_rms_norm_and_leaves_its_inputs_alone(name):
    x, residual, weight = (tensor.cuda() for tensor in inputs(2, 1024))
    before = x.clone(), residual.clone()
    got = get_kernel(name)(x, weight, 1e-5), *get_kernel(name).fused_add(x, residual, weight, 1e-5)
    exact = get_kernel("reference")(x, weight, 1e-5), *get_kernel("reference").fused_add(x, residual, weight, 1e-5)
    assert all(((ours - right).abs() <= 3 * ulp(right)).all() for ours, right in zip(got, exact, strict=True))
    assert torch.equal(x, before[0]) and torch.equal(residual, before[1])


@pytest.mark.gpu
@pytest.mark.aiter
def test_aiter_truncates_on_gfx942():
    if not torch.cuda.get_device_properties(0).gcnArchName.startswith("gfx942"):
        pytest.skip("needs gfx942")
    assert fingerprint(get_kernel("aiter")).rounding == "truncate"
    assert cells("aiter") == 20
