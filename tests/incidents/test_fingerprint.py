import pytest
import torch
import torch.nn.functional as F
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm

from aria_tiny_lab import LabError, fingerprint
from aria_tiny_lab.core.casts import Rounding
from aria_tiny_lab.incidents.rms_norm.kernels import RIVALS, get_kernel
from aria_tiny_lab.incidents.rms_norm.norm_arithmetic import NATIVE, TRANSFORMERS, Arithmetic, Eps

FIELDS = "accumulation", "rounding", "roundings", "eps", "rounds_variance", "rounds_reciprocal"
WIDTHS = pytest.mark.parametrize("width", [512, 1024, 2560])


def in_torch(x, weight, eps):
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def module(kind):
    def kernel(x, weight, eps):
        norm = kind(len(weight), eps)
        norm.weight.data = weight
        return norm(x)

    return kernel


def assert_named(kernel, hypothesis, width, **options):
    found = fingerprint(lambda *arguments: kernel(*arguments), width, **options)
    assert [getattr(found, field) for field in FIELDS] == [getattr(hypothesis, field) for field in FIELDS]


@WIDTHS
def test_every_emulated_account_is_named(width):
    others = Arithmetic(Rounding.TRUNCATE, 2), Arithmetic(eps=Eps.OUTSIDE), Arithmetic(eps=Eps.ABSENT)
    for hypothesis in (NATIVE, TRANSFORMERS, *RIVALS.values(), *others):
        assert_named(hypothesis, hypothesis, width)
    assert fingerprint(get_kernel("reference"), width).roundings == 0


@WIDTHS
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_norms_of_torch_and_transformers_are_named(width, device):
    assert_named(in_torch, NATIVE, width, device=device)
    assert_named(module(LlamaRMSNorm), TRANSFORMERS, width, device=device)
    assert_named(module(Olmo2RMSNorm), NATIVE, width, device=device)


@WIDTHS
@pytest.mark.triton
def test_the_triton_kernels_are_named(width):
    assert_named(get_kernel("triton"), NATIVE, width)
    assert_named(get_kernel("triton-truncate"), RIVALS["truncating cast"], width)


def test_a_kernel_that_no_account_fits_still_gets_its_bias():
    found = fingerprint(lambda x, weight, eps: in_torch(x, weight, eps) * 1.02)
    assert not found.known and found.rounding is None and found.bias == pytest.approx(0.02, abs=1e-3)
    assert "no known hypothesis fits" in str(found)


@pytest.mark.parametrize("kernel", [lambda x: x, lambda x, weight, eps: (x, x), lambda x, weight, eps: torch.ones(1)])
def test_a_callable_of_another_shape_is_refused(kernel):
    with pytest.raises(LabError, match="kernel"):
        fingerprint(kernel)
