"""Name a kernel's arithmetic from the outside: probe it, and see which hypothesis gives the same bits."""

import itertools
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from aria_tiny_lab.core.casts import Rounding
from aria_tiny_lab.core.errors import LabError, one_line
from aria_tiny_lab.incidents.rms_norm.norm_arithmetic import Accumulation, Arithmetic, Eps, Plain

_EPS = 1e-5
# A float32 sum in another order, or an approximate rsqrt, moves a few outputs in 100,000. The closest two hypotheses
# differ in several outputs in 100.
_FITS = 0.998


@dataclass(frozen=True)
class Fingerprint:
    """What a kernel does. The first six fields are None when no known hypothesis fits."""

    accumulation: Accumulation | None
    rounding: Rounding | None
    roundings: int | None
    eps: Eps | None
    rounds_variance: bool | None
    rounds_reciprocal: bool | None
    bias: float  # mean relative error on ordinary rows; negative is toward zero
    agreement: float  # share of the probe's outputs that the best hypothesis gives bit for bit

    @property
    def known(self) -> bool:
        return self.accumulation is not None

    def __str__(self) -> str:
        if not self.known:
            return f"no known hypothesis fits (the best gives {self.agreement:.1%} of outputs); bias {self.bias:+.3%}"
        casts = {0: "no cast", 1: f"one cast ({self.rounding})", 2: f"two casts ({self.rounding})"}
        parts = [f"sum in {self.accumulation}", casts[self.roundings or 0], f"eps {self.eps}"]
        parts += ["variance rounded to bfloat16"] * bool(self.rounds_variance)
        parts += ["reciprocal rounded to bfloat16"] * bool(self.rounds_reciprocal)
        return f"{', '.join(parts)}; bias {self.bias:+.3%}; {self.agreement:.2%} of outputs reproduced"


def _probe(width: int) -> tuple[Tensor, Tensor]:
    """Three kinds of row, and weights that are not powers of two, so that a second cast shows."""
    generator = torch.Generator().manual_seed(0)
    rows = max(16, 16384 // width)
    ordinary, faint, spiked = torch.randn(3, rows, width, generator=generator)
    ordinary *= torch.logspace(0, 1, rows)[:, None]
    faint *= torch.logspace(-3.5, -2, rows)[:, None]  # variance near eps: shows where eps sits
    spiked[:, 0] = torch.linspace(1, 2, rows) * width**0.5  # a large first term swallows the rest of a bfloat16 sum
    weight = 0.5 + torch.rand(width, generator=generator)
    return torch.cat([ordinary, faint, spiked]).bfloat16(), weight.bfloat16()


def _scores(x: Tensor, weight: Tensor, got: Tensor) -> dict[Arithmetic, float]:
    """Each hypothesis's share of `got`. Simplest first, so that a tie goes to the hypothesis that assumes least."""
    scores = {}
    for reciprocal, variance, total, eps in itertools.product((False, True), (False, True), Accumulation, Eps):
        base = Arithmetic(accumulation=total, rounds_variance=variance, rounds_reciprocal=reciprocal, eps=eps)
        normed = x * base.reciprocal_rms(x, _EPS)
        for rounding, roundings in itertools.product(Rounding, (1, 2)):
            hypothesis = replace(base, rounding=rounding, roundings=roundings)
            scores[hypothesis] = (hypothesis.weigh_and_cast(normed, weight) == got).float().mean().item()
    return scores


def fingerprint(kernel: Plain, width: int = 1024, *, device: str = "cpu") -> Fingerprint:
    """Identify the arithmetic of `kernel(x, weight, eps)`, called on bfloat16 tensors [rows, width] and [width].

    Pass `device="cuda"` for a kernel that takes only GPU tensors.
    """
    if not isinstance(width, int) or not 16 <= width <= 65536:
        raise LabError(f"The width must be a whole number from 16 to 65536, not {width!r}.")
    x, weight = _probe(width)
    try:
        got = kernel(x.to(device, copy=True), weight.to(device, copy=True), _EPS)
    except Exception as error:
        raise LabError(f"kernel(x, weight, eps) failed on bfloat16 {device} tensors: {one_line(error)}") from error
    if not isinstance(got, Tensor) or got.shape != x.shape:
        raise LabError(f"The kernel must return one tensor of its input's shape, {list(x.shape)}.")
    got, x = got.detach().cpu().float(), x.float()
    exact = x * Arithmetic().reciprocal_rms(x, _EPS) * weight.float()
    bias = (got / exact - 1)[: len(x) // 3].nanmean().item()

    if not torch.equal(got, got.bfloat16().float()):
        agreement = torch.isclose(got, exact, rtol=1e-5, atol=0).float().mean().item()
        if agreement >= _FITS:
            return Fingerprint(Accumulation.FLOAT32, None, 0, Eps.INSIDE, False, False, bias, agreement)

    scores = _scores(x, weight, got)
    best = max(scores, key=scores.__getitem__)
    if scores[best] < _FITS:
        return Fingerprint(None, None, None, None, None, None, bias, scores[best])
    found = (best.accumulation, best.rounding, best.roundings, best.eps, best.rounds_variance, best.rounds_reciprocal)
    return Fingerprint(*found, bias, scores[best])
