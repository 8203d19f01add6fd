"""Name a fault by fitting its error. Each function tries one kind, and the first that fits gives the verdict."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vecdot, vector_norm

from aria_tiny_lab.diagnosis.evidence import TOO_LARGE, Evidence, rms
from aria_tiny_lab.provenance import dtype_name
from aria_tiny_lab.verdict import Verdict

_FLOAT16_MAX, _BFLOAT16_EPS = 65504.0, 2.0**-7
Found = Iterator[tuple[Verdict, str]]


class _Fit:
    """The error and the exact value, with every token scaled to length 1."""

    def __init__(self, evidence: Evidence) -> None:
        self.e, self.size = evidence, evidence.size[:, None]
        self.exact = evidence.exact / self.size
        self.error = (evidence.theirs - evidence.exact) / self.size

    def explains(self, predicted: Tensor) -> bool:
        left = rms(vector_norm(self.error - predicted, dim=-1))
        return left <= min(max(3 * self.e.floor, 0.03 * self.e.error), 0.8 * self.e.error)

    def along(self, direction: Tensor, dim: int | None = None) -> Tensor:
        """The multiple of `direction` nearest to the error: one in all, or one for each slice along `dim`."""
        return (self.error * direction).sum(dim, keepdim=True) / direction.square().sum(dim, keepdim=True).clamp_min(
            1e-30
        )


def _times(excess: float) -> str:
    """1 + excess, with enough digits to show the excess."""
    return f"{1 + excess:z.{max(2, 1 - math.floor(math.log10(abs(excess) or 1)))}f}"


def _span(excess: Tensor) -> str:
    return f"from {_times(excess.min().item())} to {_times(excess.max().item())}"


def _overflow(e: Evidence) -> Found:
    largest = e.exact.abs().max().item()
    if bad := int((~e.theirs.isfinite()).sum()):
        if e.theirs.isinf().any() or e.theirs.dtype == torch.float16 or not e.honest.isfinite().all():
            yield (
                Verdict.PRECISION,
                f"overflow: {bad} values are infinite or NaN, where the exact ones reach {largest:.3g}.",
            )
        yield Verdict.LOGIC, f"{bad} values are NaN, though the exact ones reach only {largest:.3g}."
    if largest > _FLOAT16_MAX >= e.theirs.abs().max() > 0.98 * _FLOAT16_MAX:
        yield Verdict.PRECISION, f"overflow: values that reach {largest:.3g} are clamped to float16's range."
    source, zeroed = e.point.norm_input, 0 if e.theirs[e.wrong].any() else int(e.wrong.sum())
    if source is not None and zeroed and (e.pick(source)[e.wrong].square().sum(-1) > _FLOAT16_MAX).all():
        yield Verdict.PRECISION, f"overflow: {zeroed} tokens are zeroed, as their squares exceed float16's range."


def _routing(e: Evidence) -> Found:
    changed = int(e.wrong.sum())
    if 0 < changed < len(e.wrong) / 2 and (e.closest[e.wrong] < 2 * _BFLOAT16_EPS).all():
        yield (
            Verdict.PRECISION,
            f"too few bits in a router: {changed} tokens change experts, all of them on small margins.",
        )
    if e.is_choice:
        yield (
            Verdict.LOGIC,
            f"{changed} of {len(e.wrong)} tokens choose differently, on margins that rounding cannot cross.",
        )


def _mantissa_bits(values: Tensor) -> int:
    used = int(np.bitwise_or.reduce(values.float().cpu().contiguous().view(torch.int32).numpy(), axis=None)) | 1 << 23
    return 24 - (used & -used).bit_length()


def _bits(e: Evidence) -> Found:
    bits, full = _mantissa_bits(e.theirs), _mantissa_bits(e.honest)
    if e.truncates(2.0**-bits) or e.truncates(e.eps):
        yield (
            Verdict.PRECISION,
            f"truncation: the cast to {bits + 1} significant bits errs toward zero, a bias of {e.gain:+.2%}.",
        )
    if bits < full and e.error < min(4 * 2.0**-bits, 0.3):
        yield (
            Verdict.PRECISION,
            f"too few bits: values keep {bits + 1} significant bits, where the reference keeps {full + 1}.",
        )


def _branches(fit: _Fit) -> Found:
    if not (named := fit.e.point.branches):
        return
    # A branch may be gated or scaled on its way into the sum, so first find what it adds to each token.
    terms = torch.stack([fit.e.pick(branch) / fit.size for branch in named.values()], 1).double().nan_to_num()
    weights = torch.linalg.pinv(terms @ terms.mT, hermitian=True) @ (terms @ fit.exact.double()[..., None])
    parts = dict(zip(named, (weights * terms).to(fit.exact.dtype).unbind(1), strict=True))
    for name, part in parts.items():
        if fit.explains((excess := fit.along(part)) * part):
            yield Verdict.LOGIC, f"{name} counted {_times(excess.item())} times."
    for name, part in parts.items():
        if (
            len(parts) > 1
            and fit.explains((excess := fit.along(part, -1)) * part)
            and not fit.explains(fit.along(fit.exact, -1) * fit.exact)
        ):
            yield Verdict.LOGIC, f"a per-token scale on {name}, {_span(excess)}."


def _token_scale(fit: _Fit) -> Found:
    e, excess = fit.e, fit.along(fit.exact, -1)
    if e.exact.shape[-1] < 2 or not fit.explains(excess * fit.exact):
        return
    if e.point.norm_input is not None and len(excess) >= 8:
        # A wrong formula scales tokens by a smooth function of their size. Rounding does so erratically.
        sizes = vector_norm(e.pick(e.point.norm_input), dim=-1)
        order = torch.corrcoef(torch.stack([sizes, excess[:, 0]]).argsort().argsort().float())[0, 1]
        steps = excess[sizes.argsort(), 0].diff()
        if abs(order) > 0.8 and rms(steps) < 1.2 * excess.std():
            yield (
                Verdict.LOGIC,
                f"a per-token scale, {_span(excess)}, that follows the input's size as a different eps would.",
            )
        if (
            excess.abs().max() < 0.3
            and steps.abs().median() > 4 * e.floor / e.exact.shape[-1] ** 0.5
            and e.wrong.float().mean() > 0.3
        ):
            yield (
                Verdict.PRECISION,
                f"too few bits in the norm's statistic: an erratic per-token scale, {_span(excess)}.",
            )
    yield Verdict.LOGIC, f"a per-token scale, {_span(excess)}."


def _shape(fit: _Fit) -> Found:
    if fit.explains((excess := fit.along(fit.exact)) * fit.exact):
        yield Verdict.LOGIC, f"a gain: the value is {_times(excess.item())} times what it should be."
    yield from _branches(fit)
    tokens, width = fit.exact.shape
    if tokens >= 3 and fit.explains((bias := fit.along(1 / fit.size, 0)) / fit.size):
        yield Verdict.LOGIC, f"an added bias: the same vector, of rms {rms(bias):.3g}, on every token."
    if width >= 4 and fit.explains(shift := fit.error.mean(-1, keepdim=True)):
        shift = shift * fit.size
        yield Verdict.LOGIC, f"all values of a token move equally, by {shift.min():+.3g} to {shift.max():+.3g}."
    yield from _token_scale(fit)
    if tokens >= 3 and fit.explains((excess := fit.along(fit.exact, 0)) * fit.exact):
        yield Verdict.LOGIC, f"a per-channel scale, {_span(excess)}."
    for shards in (n for n in range(2, 17) if width % n == 0 and width >= 4 * n):
        exact, error = (t.unflatten(-1, (shards, -1)) for t in (fit.exact, fit.error))
        excess = vecdot(error, exact) / vecdot(exact, exact).clamp_min(1e-30)
        if fit.explains((excess[..., None] * exact).flatten(1)):
            yield Verdict.LOGIC, f"one scale for each token and each of {shards} shards, {_span(excess)}."


def _narrower(fit: _Fit, run_in: Callable[[torch.dtype], Tensor]) -> Found:
    """Rounding is repeatable: if the candidate rounds inside as a narrower dtype does, the two errors correlate."""
    for dtype in (torch.bfloat16, torch.float16):
        eps = torch.finfo(dtype).eps
        if eps > fit.e.eps and eps / 50 < fit.e.error < 20 * eps:
            narrow = ((fit.e.pick(run_in(dtype)) - fit.e.exact) / fit.size).nan_to_num(0, 0, 0)
            likeness = torch.cosine_similarity(narrow.flatten(), fit.error.flatten(), 0, 1e-30).item()
            if likeness > max(0.2, 6 / narrow.numel() ** 0.5):
                yield (
                    Verdict.PRECISION,
                    f"too few bits: the error correlates {likeness:.2f} with that of a {dtype_name(dtype)} run.",
                )


def _quantised(fit: _Fit) -> Found:
    """Rounding to evenly spaced levels leaves a uniform error, whose peak is only 1.7 times its rms."""
    peaks = fit.error.abs().amax(-1) / fit.error.square().mean(-1).sqrt()
    if (
        fit.error.shape[-1] >= 32
        and fit.e.error < 0.3
        and 1.5 < peaks.median() < 2.1
        and abs(fit.e.gain) < 0.3 * fit.e.error
    ):
        yield Verdict.PRECISION, "too few bits: the error is uniform, as from rounding to evenly spaced levels."


def _weights(gaps: dict[str, float], place: str) -> Found:
    for name, gap in gaps.items():
        if gap > 1e-5 and place in (name.rpartition(".")[0], name):
            verdict, kind = (Verdict.PRECISION, "too few bits") if gap < 0.1 else (Verdict.LOGIC, "other weights")
            yield verdict, f"{kind}: sampled values of {name} differ from the reference's by {gap:.2%}."


def _position(e: Evidence) -> Found:
    if e.wrong.any() and not e.wrong.all():
        first = int(e.depth[e.wrong].min())
        if first and e.wrong[e.depth >= first].float().mean() > 0.6:
            right = "position 0 is" if first == 1 else f"positions 0 to {first - 1} are"
            yield Verdict.LOGIC, f"dependence on position: {right} right, and later ones are wrong."
        if (e.position > e.depth)[e.wrong].all():
            yield Verdict.LOGIC, "only sequences with padding are wrong: look at the mask and the positions."
        if not e.wrong[e.position == e.position.max()].any() and e.wrong.float().mean() > 0.8:
            yield Verdict.LOGIC, "dependence on position: only the last is right, as when tokens can see later ones."


def causes(e: Evidence, prefill: int, weight_gaps: dict[str, float], run_in: Callable[[torch.dtype], Tensor]) -> Found:
    """Every kind that fits, most telling first. `run_in` gives the reference's value at this point in a dtype."""
    if (e.padding > -1e4).any():
        yield Verdict.LOGIC, f"{e.padding.shape[-1]} columns of vocabulary padding are left in the softmax."
    yield from _overflow(e)
    if e.rank_gap > TOO_LARGE * e.floor:
        yield Verdict.LOGIC, f"ranks disagree, by {e.rank_gap:.1%}: a partial sum is never reduced."
    yield from _routing(e)
    yield from _bits(e)
    fit, decoded = _Fit(e), e.position >= prefill
    if decoded.any() and e.wrong[decoded].float().mean() >= 0.5 and not e.wrong[~decoded].any():
        yield from _narrower(fit, run_in)
        yield Verdict.LOGIC, "dependence on position: the prefill is right, and decoding from the cache is wrong."
    yield from _shape(fit)
    yield from _narrower(fit, run_in)
    yield from _quantised(fit)
    yield from _weights(weight_gaps, e.point.place)
    yield from _position(e)
